//! Feeds saved logs to the search for errors.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::files::{self, Lines};
use super::framing::unframe;
use super::{MAX_LINE, Refusal};
use crate::messages::Collector;

/// Reads every text under `paths`. Returns notes on what could be read only in part.
pub fn read_logs(paths: &[PathBuf], collector: &mut Collector) -> anyhow::Result<Vec<String>> {
    files::each_text(paths, |origin, lines| {
        let result = read_log(lines, collector);
        collector.end_entry();
        match result {
            // A folder's other files may be anything.
            Err(refusal) if !origin.named => tracing::warn!("{origin}: {refusal}"),
            result => result?,
        }
        Ok(())
    })
}

fn read_log(lines: &mut Lines<'_>, collector: &mut Collector) -> Result<(), Refusal> {
    // The pieces of lines that the container runtime split, by output stream.
    let mut pieces: BTreeMap<bool, Vec<u8>> = BTreeMap::new();
    while let Some((number, line)) = lines.next_line()? {
        let frame = unframe(line);
        let text = pieces.entry(frame.stderr).or_default();
        text.extend_from_slice(&frame.text);
        if text.len() > MAX_LINE {
            return Err(Refusal::LongLine(number));
        }
        if !frame.partial {
            let stamp = frame.time.and_then(|time| time.parse().ok());
            collector.line(&String::from_utf8_lossy(text), stamp);
            text.clear();
        }
    }
    for text in pieces.values() {
        collector.line(&String::from_utf8_lossy(text), None);
    }
    Ok(())
}
