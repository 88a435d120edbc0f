//! A `forebay serve` process, and a plain HTTP client for it.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::process;

/// Many times the server's keep-alive.
const TIMEOUT: Duration = Duration::from_secs(120);
pub const IDLE_CONNECTIONS: usize = 1000;
pub const STALLED_UPLOADS: usize = 50;
/// Under the smallest default of `--max-request`.
const UPLOAD_BYTES: usize = 60_000;

/// A server on a free port of loopback, until it is dropped.
pub struct Server {
    host: Child,
    pub url: String,
}

pub struct Response {
    pub status: u16,
    pub body: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.host.kill();
        let _ = self.host.wait();
    }
}

impl Server {
    /// `serve` has its model and `--json`.
    pub fn start(serve: &mut Command) -> Result<Self> {
        let host = serve.arg("--port=0").stdout(Stdio::piped()).spawn()?;
        let mut server = Self { host, url: String::new() };
        let stdout = server.host.stdout.take().context("the server has no stdout")?;
        let ready = BufReader::new(stdout).lines().next().context("the server did not start")??;
        let ready: serde_json::Value = serde_json::from_str(&ready)?;
        server.url = ready["url"].as_str().context("the server named no address")?.to_owned();
        Ok(server)
    }

    pub fn kill_board(&self) -> Result<()> {
        let parent = format!("PPid:\t{}\n", self.host.id());
        let is_board = |entry: &fs::DirEntry| {
            fs::read_to_string(entry.path().join("status")).is_ok_and(|it| it.contains(&parent))
        };
        let board = fs::read_dir("/proc")?.flatten().find(is_board).context("there is no board")?;
        process::run(Command::new("sh").args(["-c", "kill -9 $0"]).arg(board.file_name()))?
            .check()?;
        Ok(())
    }

    /// `line` is a method and a path.
    pub fn request(&self, line: &str, body: &str) -> Result<Response> {
        Response::read(self.send(line, body)?)
    }

    pub fn send(&self, line: &str, body: &str) -> Result<TcpStream> {
        let mut stream = self.send_head(line, body.len())?;
        stream.write_all(body.as_bytes())?;
        Ok(stream)
    }

    /// HTTP/1.0, so that the response has no chunks.
    pub fn send_head(&self, line: &str, body_bytes: usize) -> Result<TcpStream> {
        let mut stream = self.connect()?;
        let head = format!("{line} HTTP/1.0\r\nContent-Length: {body_bytes}\r\n\r\n");
        stream.write_all(head.as_bytes())?;
        Ok(stream)
    }

    pub fn metric(&self, name: &str) -> Result<f64> {
        let text = self.request("GET /metrics", "")?.body;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("forebay_{name} ")));
        Ok(value.with_context(|| format!("there is no metric {name}"))?.parse()?)
    }

    /// Idle connections, and uploads that lack their last byte, for as long as they are kept.
    pub fn crowd(&self) -> Result<Vec<TcpStream>> {
        let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
        let stalled = |_| {
            let mut stream = self.send_head("POST /v1/completions", UPLOAD_BYTES + 1)?;
            // The server may have closed it already.
            let _ = stream.write_all(&[b' '; UPLOAD_BYTES]);
            Ok(stream)
        };
        let idle = (0..IDLE_CONNECTIONS).map(|_| self.connect());
        idle.chain((0..STALLED_UPLOADS).map(stalled)).collect()
    }

    fn connect(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect(self.url.trim_start_matches("http://"))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(stream)
    }
}

impl Response {
    pub fn read(stream: TcpStream) -> Result<Self> {
        let response = io::read_to_string(stream)?;
        let (head, body) = response.split_once("\r\n\r\n").context("no response")?;
        let status = head.split(' ').nth(1).context("the response has no status")?.parse()?;
        Ok(Self { status, body: body.to_owned() })
    }
}
