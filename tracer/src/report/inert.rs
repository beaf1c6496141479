//! Keeps text from the cluster or the wire from acting on whatever displays it.
//!
//! Any string in a report may hold a certificate's name or a proxy's reply, so each format passes
//! all of its content through here, and then through the escaping of its own syntax.

use std::fmt::{self, Write};

use serde::Serialize;

/// Displays a value on one line, with the characters that would steer a terminal or reorder the
/// text around them spelled out, as in `\u{1b}`.
pub struct Inert<T>(pub T);

impl<T: fmt::Display> fmt::Display for Inert<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|character| {
            if steers(character) {
                character.escape_default().fmt(f)
            } else {
                f.write_char(character)
            }
        })
    }
}

/// Controls, direction marks, line separators, and the two characters that XML forbids besides.
fn steers(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
                | '\u{fffe}' | '\u{ffff}'
        )
}

/// Indented JSON with the same value, and safe to print: JSON itself escapes only ASCII controls.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut escaped = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character != '\n' && steers(character) {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    Ok(escaped + "\n")
}
