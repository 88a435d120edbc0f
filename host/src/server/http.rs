//! HTTP/1.1 with one request for each connection. Every read is bounded in size and in time.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use forebay_shared::size::Size;

use super::api_error::ApiError;

const MAX_HEAD_BYTES: u64 = 16 << 10;
const MAX_HEADERS: usize = 100;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For a whole body, and for a client that takes none of an answer.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// For the rest of a request that was refused.
const LINGER: Duration = Duration::from_secs(2);

/// What the server needs of a request's line and headers.
#[derive(Debug, Default)]
pub(super) struct Head {
    pub method: String,
    /// Without its query.
    pub path: String,
    pub bearer: Option<Vec<u8>>,
    /// A browser sent it for a web page.
    pub has_origin: bool,
    length: u64,
    is_chunked: bool,
    expects_continue: bool,
}

struct DeadlineStream {
    stream: TcpStream,
    deadline: Instant,
}

impl Read for DeadlineStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        self.stream.set_read_timeout(Some(left))?;
        self.stream.read(into)
    }
}

pub(super) struct Connection {
    reader: BufReader<DeadlineStream>,
    /// HTTP/1.0 has no chunks: there the end of a body is the end of the connection.
    supports_chunked: bool,
    /// The method is HEAD.
    omits_body: bool,
    /// What the path takes, for a 405.
    pub allowed_methods: &'static str,
    is_read: bool,
    /// Once the response has begun.
    pub status: Option<u16>,
}

fn unreadable(error: io::Error) -> ApiError {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => {
            ApiError::new(408, "request_timeout", "the request took too long to arrive")
        }
        _ => malformed(error),
    }
}

fn malformed(cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(None, format_args!("the request is not valid HTTP: {cause}"))
}

fn headers_too_large() -> ApiError {
    ApiError::new(431, "headers_too_large", "the request's headers are too large")
}

/// A target may be a whole URL (RFC 9112, 3.2.2).
fn path_of(target: &str) -> &str {
    let target = target.split('?').next().unwrap_or_default();
    match target.split_once("://").filter(|_| !target.starts_with('/')) {
        Some((_, rest)) => rest.find('/').map_or("/", |start| &rest[start..]),
        None => target,
    }
}

/// A length may be repeated, but only with the same value (RFC 9112, 6.3).
fn parse_content_length(length: &mut Option<u64>, value: &[u8]) -> Result<(), ApiError> {
    for digits in String::from_utf8_lossy(value).split(',').map(str::trim) {
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(malformed("its Content-Length is not a number"));
        }
        let stated = digits.parse().unwrap_or(u64::MAX);
        if length.replace(stated).is_some_and(|earlier| earlier != stated) {
            return Err(malformed("it has two lengths"));
        }
    }
    Ok(())
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(BODY_TIMEOUT))?;
        let reader =
            BufReader::new(DeadlineStream { stream, deadline: Instant::now() + HEAD_TIMEOUT });
        Ok(Self {
            reader,
            supports_chunked: true,
            omits_body: false,
            allowed_methods: "",
            is_read: false,
            status: None,
        })
    }

    pub fn read_head(&mut self) -> Result<Head, ApiError> {
        let mut bytes = Vec::new();
        // Empty lines may come first (RFC 9112, 2.2).
        while self.read_request_line(&mut bytes)?.trim_ascii().is_empty() {}
        self.read_to_blank_line(&mut bytes)?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes) {
            Ok(httparse::Status::Complete(_)) => {}
            Ok(httparse::Status::Partial) => return Err(malformed("its headers have no end")),
            Err(httparse::Error::TooManyHeaders) => return Err(headers_too_large()),
            Err(cause) => return Err(malformed(cause)),
        }
        self.omits_body = request.method == Some("HEAD");
        self.supports_chunked = request.version == Some(1);
        let mut head = Head {
            method: request.method.unwrap_or_default().to_owned(),
            path: path_of(request.path.unwrap_or_default()).to_owned(),
            ..Head::default()
        };
        let mut length = None;
        for httparse::Header { name, value } in request.headers.iter() {
            match name.to_ascii_lowercase().as_str() {
                "content-length" => parse_content_length(&mut length, value)?,
                "transfer-encoding"
                    if value.eq_ignore_ascii_case(b"chunked") && !head.is_chunked =>
                {
                    head.is_chunked = true
                }
                "transfer-encoding" => return Err(malformed("only chunks are understood")),
                "expect" if value.eq_ignore_ascii_case(b"100-continue") => {
                    head.expects_continue = self.supports_chunked
                }
                "origin" => head.has_origin = true,
                "authorization" => {
                    let split = value.split_at_checked("bearer ".len());
                    let bearer =
                        split.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
                    head.bearer = bearer.map(|(_, key)| key.trim_ascii().to_vec());
                }
                _ => {}
            }
        }
        // A proxy in front might end such a body elsewhere (RFC 9112, 6.3).
        if head.is_chunked && length.is_some() {
            return Err(malformed("it has both a length and chunks"));
        }
        head.length = length.unwrap_or(0);
        self.is_read = head.length == 0 && !head.is_chunked;
        Ok(head)
    }

    pub fn read_body(&mut self, head: &Head, max: u64) -> Result<Vec<u8>, ApiError> {
        self.reader.get_mut().deadline = Instant::now() + BODY_TIMEOUT;
        if head.expects_continue && head.length <= max {
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n").map_err(unreadable)?;
        }
        let mut body = Vec::new();
        if head.is_chunked {
            while let bytes @ 1.. = self.read_chunk_size()? {
                self.read_more(&mut body, bytes, max)?;
                if !matches!(self.read_line(&mut Vec::new())?, b"\r\n" | b"\n") {
                    return Err(malformed("a chunk is longer than its size"));
                }
            }
            self.read_to_blank_line(&mut Vec::new())?;
        } else {
            self.read_more(&mut body, head.length, max)?;
        }
        self.is_read = true;
        Ok(body)
    }

    pub fn respond(&mut self, status: u16, content_type: &str, body: &str) -> io::Result<()> {
        let head = self.head(status, content_type);
        let sent = if self.omits_body { "" } else { body };
        self.write(format!("{head}Content-Length: {}\r\n\r\n{sent}", body.len()).as_bytes())
    }

    /// Begins a response of unknown length.
    pub fn begin(&mut self, content_type: &str) -> io::Result<()> {
        let head = self.head(200, content_type);
        let framing = if self.supports_chunked { "Transfer-Encoding: chunked\r\n" } else { "" };
        self.write(format!("{head}{framing}X-Accel-Buffering: no\r\n\r\n").as_bytes())
    }

    /// More of such a response. An empty text is its end.
    pub fn send(&mut self, text: &str) -> io::Result<()> {
        match self.supports_chunked {
            true => self.write(format!("{:x}\r\n{text}\r\n", text.len()).as_bytes()),
            false => self.write(text.as_bytes()),
        }
    }

    /// Whether the client has closed its end. Anything more that it sends is dropped.
    pub fn is_closed(&mut self) -> bool {
        let mut stream = &self.reader.get_ref().stream;
        let read = stream.set_nonblocking(true).and_then(|()| stream.read(&mut [0; 256]));
        let is_open =
            read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |bytes| bytes > 0);
        !is_open || stream.set_nonblocking(false).is_err()
    }

    /// Closing with bytes unread would reset the connection, and the client would lose the response.
    pub fn close(mut self) {
        if !self.is_read && self.reader.get_ref().stream.shutdown(Shutdown::Write).is_ok() {
            self.reader.get_mut().deadline = Instant::now() + LINGER;
            let _ = io::copy(&mut self.reader, &mut io::sink());
        }
    }

    fn head(&mut self, status: u16, content_type: &str) -> String {
        self.status = Some(status);
        let reason = match status {
            200 => "OK",
            400 => "Bad Request",
            401 => "Unauthorized\r\nWWW-Authenticate: Bearer",
            403 => "Forbidden",
            404 => "Not Found",
            405 => &format!("Method Not Allowed\r\nAllow: {}", self.allowed_methods),
            408 => "Request Timeout",
            413 => "Content Too Large",
            414 => "URI Too Long",
            429 => "Too Many Requests\r\nRetry-After: 1",
            431 => "Request Header Fields Too Large",
            503 => "Service Unavailable",
            _ => "Internal Server Error",
        };
        let date = chrono::Utc::now().format("%a, %d %b %Y %H:%M:%S GMT");
        format!(
            "HTTP/1.1 {status} {reason}\r\nDate: {date}\r\nContent-Type: {content_type}\r\n\
             Cache-Control: no-store\r\nConnection: close\r\n"
        )
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.reader.get_mut().stream.write_all(bytes)
    }

    fn read_more(&mut self, body: &mut Vec<u8>, bytes: u64, max: u64) -> Result<(), ApiError> {
        let start = body.len();
        if bytes > max - start as u64 {
            let message =
                format!("the request is larger than {}; --max-request raises that", Size(max));
            return Err(ApiError::new(413, "request_too_large", message));
        }
        body.resize(start + bytes as usize, 0);
        self.reader.read_exact(&mut body[start..]).map_err(unreadable)
    }

    fn read_chunk_size(&mut self) -> Result<u64, ApiError> {
        let mut line = Vec::new();
        self.read_line(&mut line)?;
        match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, bytes))) if line[0].is_ascii_hexdigit() => Ok(bytes),
            _ => Err(malformed("a chunk has no size")),
        }
    }

    fn read_request_line<'a>(&mut self, lines: &'a mut Vec<u8>) -> Result<&'a [u8], ApiError> {
        self.read_line(lines).map_err(|error| match error.status {
            431 => ApiError::new(414, "url_too_long", "the request's URL is too long"),
            _ => error,
        })
    }

    fn read_to_blank_line(&mut self, lines: &mut Vec<u8>) -> Result<(), ApiError> {
        while !self.read_line(lines)?.trim_ascii().is_empty() {}
        Ok(())
    }

    /// Appends one line to `lines`, and returns it.
    fn read_line<'a>(&mut self, lines: &'a mut Vec<u8>) -> Result<&'a [u8], ApiError> {
        let start = lines.len();
        let left = MAX_HEAD_BYTES - start as u64;
        let bytes = self.reader.by_ref().take(left).read_until(b'\n', lines).map_err(unreadable)?;
        match &lines[start..] {
            line @ [.., b'\n'] => Ok(line),
            _ if bytes as u64 == left => Err(headers_too_large()),
            _ => Err(malformed("it ends early")),
        }
    }
}
