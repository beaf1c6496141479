//! As much HTTP/1.1 as an apiserver needs from a webhook.

use std::io::{ErrorKind, Read, Write};

use anyhow::Result;

pub struct Request {
    pub path: String,
    pub body: Vec<u8>,
}

/// The next request, or nothing once the client has left.
pub fn read_request(stream: &mut (impl Read + Write)) -> Result<Option<Request>> {
    let mut bytes = Vec::new();
    loop {
        let mut chunk = [0; 16 * 1024];
        match stream.read(&mut chunk) {
            Ok(0) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            read => bytes.extend(&chunk[..read?]),
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut head = httparse::Request::new(&mut headers);
        let start = match head.parse(&bytes) {
            Ok(httparse::Status::Complete(start)) => start,
            Ok(httparse::Status::Partial) => continue,
            Err(error) => {
                reply(stream, 400, "")?;
                return Err(error.into());
            }
        };
        let length = head
            .headers
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case("content-length"));
        let length = length.map_or(Ok("0"), |it| str::from_utf8(it.value))?;
        if bytes.len() >= start + length.parse::<usize>()? {
            return Ok(Some(Request {
                path: head.path.unwrap_or_default().into(),
                body: bytes[start..].into(),
            }));
        }
    }
}

pub fn reply(stream: &mut impl Write, status: u16, body: &str) -> Result<()> {
    let length = body.len();
    let reply = format!(
        "HTTP/1.1 {status} \r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}"
    );
    stream.write_all(reply.as_bytes())?;
    Ok(stream.flush()?)
}
