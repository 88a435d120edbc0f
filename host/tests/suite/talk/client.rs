//! Starts `forebay serve`, and talks to it over sockets of its own on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, sleep};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::FLAGS;
use crate::fixture::forebay;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const KEY: &str = "Authorization: Bearer sesame\r\n";
pub const TIMEOUT_SCALE: &str = "FOREBAY_TIMEOUT_SCALE";
/// A server is killed at this age, which ends any wait for it.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Server {
    pub host: Child,
    pub address: String,
    /// Dropping it calls that off.
    _watchdog: Sender<()>,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.host.kill();
        let _ = self.host.wait();
    }
}

/// The status and the body. With HTTP/1.0 a body comes as it is.
pub fn response(mut stream: impl Read) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.to_owned())
}

pub fn events(body: &str) -> Vec<Value> {
    let data: Vec<_> = body.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    assert_eq!(data.last(), Some(&"[DONE]"), "{body}");
    data[..data.len() - 1].iter().map(|data| serde_json::from_str(data).unwrap()).collect()
}

pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event["choices"][0].pointer(pointer)?.as_str()).collect()
}

pub fn skip_to(stream: &mut impl BufRead, start: &str) {
    assert!(stream.lines().any(|line| line.unwrap().starts_with(start)), "no {start}");
}

impl Server {
    /// The process of its first board.
    #[cfg(target_os = "linux")]
    pub fn board(&self) -> Pid {
        crate::survival::children_of(self.host.id())[0]
    }

    #[cfg(not(target_os = "linux"))]
    pub fn board(&self) -> Pid {
        let mut oldest = Command::new("pgrep");
        oldest.args(["-o", "-f", "-P", &self.host.id().to_string(), "__native-board"]);
        let found = String::from_utf8(oldest.output().unwrap().stdout).unwrap();
        Pid::from_raw(found.trim().parse().unwrap())
    }

    pub fn start(model: &Path, flags: &str) -> Self {
        Self::spawn(&mut Self::command(model, flags))
    }

    /// No timeout passes and no keep-alive is due, however slowly the test runs, unless it asks.
    pub fn command(model: &Path, flags: &str) -> Command {
        let silence = if flags.contains("--keep-alive") { "" } else { "--keep-alive 600" };
        let mut command =
            forebay("serve", model, &format!("{FLAGS} --port 0 --json {silence} {flags}"));
        command.env(TIMEOUT_SCALE, "1000");
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self::launch(command.env("FOREBAY_API_KEY", "sesame").stderr(Stdio::null()))
    }

    /// Leaves the key and stderr as the command has them.
    pub fn launch(command: &mut Command) -> Self {
        let mut host = command.stdout(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_raw(host.id() as i32);
        let (_watchdog, called_off) = mpsc::channel();
        thread::spawn(move || {
            if called_off.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        });
        let line = BufReader::new(host.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let ready: Value = serde_json::from_str(&line).unwrap();
        let port = ready["url"].as_str().unwrap().strip_prefix("http://127.0.0.1:").unwrap();
        Self { host, address: format!("127.0.0.1:{port}"), _watchdog }
    }

    pub fn send(&self, request: &str) -> BufReader<TcpStream> {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        BufReader::new(stream)
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        response(self.send(&format!("GET {path} HTTP/1.0\r\n{KEY}\r\n")))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> BufReader<TcpStream> {
        let body = body.to_string();
        self.send(&format!(
            "POST {path} HTTP/1.0\r\n{KEY}Content-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn answer(&self, path: &str, body: &Value) -> Value {
        let (status, body) = response(self.post(path, body));
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    pub fn await_metric(&self, line: &str) {
        let is_there = |_| {
            sleep(Duration::from_millis(10));
            self.get("/metrics").1.contains(&format!("\nforebay_{line}\n"))
        };
        assert!((0..3000).any(is_there), "no {line} in {}", self.get("/metrics").1);
    }
}
