//! One connection's life: its first byte, its requests, its timeouts, and a lingering close.

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue, TRANSFER_ENCODING};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::response;
use super::socket::{Socket, TrackedBody};
use super::table::{Entry, Peer, Phase, Table};
use super::upload::RequestBody;
use crate::server::api_error::ApiError;
use crate::server::request_log::Record;
use crate::server::{cors, routes};

/// For a request's head, and for each of hyper's two buffers.
const MAX_BUFFER_BYTES: usize = 16 << 10;
/// For a connection's first byte, and from a request's first byte to the end of its head.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// Between two requests. It is longer than that of common proxies, so that they close first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// For a client that takes none of a response.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// For the rest of a request that was refused.
const LINGER: Duration = Duration::from_secs(2);

/// Why a connection ends.
enum End {
    /// Nothing is owed to the client, but what it has been sent must reach it.
    Close,
    /// The client gets this as its last response.
    Refuse(ApiError),
    /// The client has left, or reads nothing.
    Abort,
}

pub(super) async fn serve(entry: Entry, stream: TcpStream) {
    let Entry { table, peer } = &entry;
    let _ = stream.set_nodelay(true);
    let first_byte = timeout(peer.timeout(HEAD_TIMEOUT), stream.peek(&mut [0])).await;
    let stream = Rc::new(RefCell::new(stream));
    let end = match first_byte {
        Err(_) => End::Refuse(ApiError::too_slow()),
        Ok(Ok(1..)) => match table.activate(peer).await {
            // Boxed, so that the task of a silent connection stays small.
            true => Box::pin(exchange(&entry, &stream)).await,
            false => {
                End::Refuse(ApiError::new(503, "overloaded", "there are too many connections"))
            }
        },
        Ok(_) => End::Abort,
    };
    match end {
        End::Close => {}
        End::Refuse(error) => {
            let record = Record::new(&table.server.settings, "-", "-");
            record.failed(&error);
            count_response(table, &record, error.status);
            drop(record);
            // A client that has left no room for so few bytes does not read them either.
            let _ = stream.borrow().try_write(response::raw_refusal(&error).as_bytes());
        }
        End::Abort => return,
    }
    if peer.phase() != Phase::Silent {
        peer.enter(Phase::Closing);
    }
    let _ = timeout(peer.timeout(LINGER), linger(&stream, peer)).await;
}

/// Lets hyper serve requests until it is done, the client leaves or a timeout passes.
async fn exchange(Entry { table, peer }: &Entry, stream: &Rc<RefCell<TcpStream>>) -> End {
    let service = service_fn(|request| {
        peer.enter(Phase::Answering);
        Box::pin(respond(table, peer, request))
    });
    let socket = Socket::new(Rc::clone(stream), Rc::clone(peer));
    let mut http = http1::Builder::new()
        .max_buf_size(MAX_BUFFER_BYTES)
        .max_header_size(MAX_BUFFER_BYTES)
        .header_read_timeout(None)
        // A client that shuts its side after a request still gets a response that is ready.
        .half_close(true)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(socket), service);
    let mut timer = pin!(sleep(HEAD_TIMEOUT));
    let outcome = poll_fn(|context| {
        if let Poll::Ready(outcome) = http.poll_without_shutdown(context) {
            return Poll::Ready(Ok(outcome));
        }
        let is_waiting = peer.phase() == Phase::Answering && peer.blocked_since.get().is_none();
        if is_waiting && has_left(&stream.borrow(), context) {
            return Poll::Ready(Err(End::Abort));
        }
        let Some(deadline) = deadline(peer) else { return Poll::Pending };
        timer.as_mut().reset(deadline);
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Err(match peer.phase() {
            Phase::Idle => End::Close,
            Phase::Head => End::Refuse(ApiError::too_slow()),
            _ => End::Abort,
        }))
    });
    let error = match outcome.await {
        Ok(Ok(())) => return End::Close,
        Ok(Err(error)) => error,
        Err(end) => return end,
    };
    let parts = http.into_parts();
    if error.is_incomplete_message() && peer.phase() == Phase::Head {
        End::Refuse(ApiError::malformed("it ends early"))
    } else if parts.io.inner().owes_refusal {
        End::Refuse(unparsed_head(&error, &parts.read_buf))
    } else {
        End::Close
    }
}

async fn respond(
    table: &Table,
    peer: &Rc<Peer>,
    request: Request<Incoming>,
) -> Result<hyper::Response<TrackedBody>, Infallible> {
    let (head, incoming) = request.into_parts();
    let settings = &table.server.settings;
    let record = Record::new(settings, head.method.as_str(), head.uri.path());
    let mut body = RequestBody::new(incoming, table, peer);
    let codings = head.headers.get_all(TRANSFER_ENCODING).iter();
    let is_coded = codings
        .enumerate()
        .any(|(index, coding)| index > 0 || !coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
    let outcome = match is_coded {
        true => Err(ApiError::malformed("only chunks are understood")),
        false => routes::respond(&table.server, &head, &mut body, &record).await,
    };
    let outcome = outcome.inspect_err(|error| record.failed(error));
    let mut response =
        outcome.unwrap_or_else(|error| response::refusal(error, routes::error_form(&head)));
    cors::add_headers(&settings.cors_origins, &head, response.headers_mut());
    if !body.is_read() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    count_response(table, &record, response.status().as_u16());
    Ok(response.map(|body| TrackedBody { body, peer: Rc::clone(peer), _record: record }))
}

fn count_response(table: &Table, record: &Record, status: u16) {
    record.set_status(status);
    *table.server.metrics().responses.entry(status).or_default() += 1;
}

/// A body has a timeout of its own, and the model may take any time.
fn deadline(peer: &Peer) -> Option<Instant> {
    match peer.phase() {
        Phase::Idle => Some(peer.since() + peer.timeout(IDLE_TIMEOUT)),
        Phase::Head => Some(peer.since() + peer.timeout(HEAD_TIMEOUT)),
        _ => Some(peer.blocked_since.get()? + peer.timeout(WRITE_TIMEOUT)),
    }
}

/// Behind a pipelined request the end cannot be seen. Then a keep-alive's write fails instead.
fn has_left(stream: &TcpStream, context: &mut Context<'_>) -> bool {
    matches!(stream.poll_peek(context, &mut ReadBuf::new(&mut [0])), Poll::Ready(Ok(0) | Err(_)))
}

fn unparsed_head(error: &hyper::Error, head: &[u8]) -> ApiError {
    if !error.is_parse_too_large() {
        ApiError::malformed(error)
    } else if head.contains(&b'\n') {
        ApiError::new(431, "headers_too_large", "the request's headers are too large")
    } else {
        ApiError::new(414, "url_too_long", "the request's URL is too long")
    }
}

/// Closing with bytes unread would reset the connection, and the client would lose the response.
async fn linger(stream: &RefCell<TcpStream>, peer: &Peer) -> std::io::Result<()> {
    poll_fn(|context| Pin::new(&mut *stream.borrow_mut()).poll_shutdown(context)).await?;
    poll_fn(|context| {
        let mut discarded = [0; 4096];
        loop {
            let mut buffer = ReadBuf::new(&mut discarded);
            ready!(Pin::new(&mut *stream.borrow_mut()).poll_read(context, &mut buffer))?;
            if buffer.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            peer.last_read.set(Instant::now());
        }
    })
    .await
}
