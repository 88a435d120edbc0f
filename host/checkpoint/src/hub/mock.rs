//! A mock hub on the loopback interface, with one repository and a script of faults.
//!
//! Like the real one, it pages its list of files and redirects downloads: a small file to a path of
//! its own, and a large one to a second server, which takes only bounded ranges.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const REPO: &str = "owner/model";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const OLDER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
/// The revisions that stand for [`OLDER_COMMIT`], as a request spells them.
const OLDER_REFS: [&str; 2] = ["v1", "refs%2Fpr%2F7"];
const PAGE_ENTRIES: usize = 3;

/// What happens to one request for a large file.
#[derive(Clone, Copy)]
pub enum Fault {
    CutAfter(usize),
    Stall,
    FlipByte,
    IgnoreRange,
    Status(u16),
}

pub struct Request {
    pub path: String,
    pub to_storage: bool,
    pub offset: usize,
    /// Where the range that it asks for ends, if it says.
    pub end: Option<usize>,
    pub has_token: bool,
    pub forbids_compression: bool,
}

#[derive(Default)]
pub struct State {
    pub files: Vec<(String, Vec<u8>)>,
    /// Those of [`OLDER_COMMIT`].
    pub older_files: Vec<(String, Vec<u8>)>,
    /// Whether the hub has lost that commit, as after a squash.
    pub is_squashed: bool,
    /// The most bytes that one answer holds.
    pub max_range_bytes: Option<usize>,
    pub faults: VecDeque<Fault>,
    pub gated: bool,
    /// What the list of files adds to the size of each large one.
    pub overstated_bytes: u64,
    pub requests: Vec<Request>,
}

#[derive(Clone)]
pub struct MockHub {
    pub endpoint: String,
    storage: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: Vec<(String, Vec<u8>)>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners
            .each_ref()
            .map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { endpoint, storage, state };
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let hub = hub.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let hub = hub.clone();
                    thread::spawn(move || hub.serve(stream, is_storage));
                }
            });
        }
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, mut stream: TcpStream, to_storage: bool) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let request = Request {
            path: head[0].split(' ').nth(1).unwrap().replace("%20", " "),
            to_storage,
            offset: range.map_or(0, |(first, _)| first.parse().unwrap()),
            end: range.and_then(|(_, last)| Some(last.parse::<usize>().ok()? + 1)),
            has_token: header("authorization: Bearer ").is_some(),
            forbids_compression: header("accept-encoding: ") == Some("identity"),
        };

        let mut state = self.state();
        let fault = if to_storage { state.faults.pop_front() } else { None };
        let part = match fault {
            Some(Fault::IgnoreRange) => (0, None),
            _ => (request.offset, request.end),
        };
        let (status, extra, mut body) = match fault {
            Some(Fault::Status(status)) => (status, "retry-after: 0\r\n".into(), Vec::new()),
            _ if to_storage && request.end.is_none() => (400, String::new(), Vec::new()),
            _ => self.answer(&state, &request.path, part),
        };
        state.requests.push(request);
        drop(state);

        let length = body.len();
        match fault {
            Some(Fault::CutAfter(bytes)) => body.truncate(bytes),
            Some(Fault::Stall) => body.clear(),
            Some(Fault::FlipByte) => body[length / 2] ^= 1,
            _ => {}
        }
        let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}");
        let _ = stream.write_all(&[format!("{head}\r\n{extra}\r\n").as_bytes(), &body].concat());
        if matches!(fault, Some(Fault::Stall)) {
            let _ = stream.read(&mut [0]);
        }
    }

    /// The status, further header lines and the body.
    fn answer(
        &self,
        state: &State,
        path: &str,
        (offset, end): (usize, Option<usize>),
    ) -> (u16, String, Vec<u8>) {
        let is_older = path.contains(OLDER_COMMIT);
        let commit = if is_older { OLDER_COMMIT } else { COMMIT };
        let files = if is_older { &state.older_files } else { &state.files };
        let stored = if is_older { format!("/{commit}/") } else { "/file/".into() };
        let tree = format!("/api/models/{REPO}/tree/{commit}?recursive=true");
        let no_revision = (404, "x-error-code: RevisionNotFound\r\n".into(), Vec::new());
        if is_older && state.is_squashed {
            no_revision
        } else if let Some(revision) = path.strip_prefix(&format!("/api/models/{REPO}/revision/")) {
            let sha = match revision {
                "main" => COMMIT,
                _ if OLDER_REFS.contains(&revision) => OLDER_COMMIT,
                _ => return no_revision,
            };
            (200, String::new(), json!({ "sha": sha }).to_string().into())
        } else if let Some(cursor) = path.strip_prefix(&tree) {
            let start = cursor.strip_prefix("&cursor=").map_or(0, |at| at.parse().unwrap());
            let end = files.len().min(start + PAGE_ENTRIES);
            let page: Vec<_> =
                files[start..end].iter().map(|file| entry(file, state.overstated_bytes)).collect();
            let link = format!("link: <{}{tree}&cursor={end}>; rel=\"next\"\r\n", self.endpoint);
            let link = if end < files.len() { link } else { String::new() };
            (200, link, json!(page).to_string().into())
        } else if state.gated {
            (401, "x-error-code: GatedRepo\r\n".into(), Vec::new())
        } else if let Some(name) = path.strip_prefix(&format!("/{REPO}/resolve/{commit}/")) {
            let server = if is_large(name) { self.storage.as_str() } else { "" };
            (302, format!("location: {server}{stored}{}\r\n", name.replace(' ', "%20")), Vec::new())
        } else if let Some(name) = path.strip_prefix(&stored) {
            let (_, bytes) = files.iter().find(|file| file.0 == name).unwrap();
            let end = end.unwrap_or(bytes.len());
            let part = offset..state.max_range_bytes.map_or(end, |max| end.min(offset + max));
            let range = format!("content-range: bytes {offset}-{}/*\r\n", part.end - 1);
            (if part.len() < bytes.len() { 206 } else { 200 }, range, bytes[part].to_vec())
        } else {
            (401, "x-error-code: RepoNotFound\r\n".into(), Vec::new())
        }
    }
}

fn is_large(name: &str) -> bool {
    !name.ends_with(".json")
}

fn entry((name, bytes): &(String, Vec<u8>), overstated_bytes: u64) -> serde_json::Value {
    let hex = |algorithm, bytes: &[u8]| -> String {
        digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    };
    let git_blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    json!({
        "type": "file",
        "path": name,
        "size": bytes.len() as u64 + if is_large(name) { overstated_bytes } else { 0 },
        "oid": hex(&SHA1_FOR_LEGACY_USE_ONLY, &git_blob),
        "lfs": is_large(name).then(|| json!({ "oid": hex(&SHA256, bytes) })),
    })
}
