//! Responses, with the headers that each kind has.

use http_body_util::{Either, Full};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{
    ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE,
};
use serde_json::Value;

use crate::server::api_error::{ApiError, Detail};
use crate::server::openai;
use crate::server::relay::Relay;

pub(in crate::server) const EVENT_STREAM: &str = "text/event-stream";
pub(in crate::server) const JSON: &str = "application/json";

pub(super) type ResponseBody = Either<Full<Bytes>, Relay>;
pub(in crate::server) type Response = hyper::Response<ResponseBody>;

pub(in crate::server) fn whole(
    status: u16,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response {
    let mut response = with_headers(content_type, Either::Left(Full::new(body.into())));
    *response.status_mut() = StatusCode::from_u16(status).expect("a status has three digits");
    response
}

/// A response of unknown length, which a proxy must not hold back.
pub(in crate::server) fn streamed(content_type: &'static str, body: Relay) -> Response {
    let mut response = with_headers(content_type, Either::Right(body));
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

pub(in crate::server) fn no_content() -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

/// `json` gives an error the form of the request's dialect.
pub(super) fn refusal(error: ApiError, json: fn(&ApiError) -> Value) -> Response {
    if let Detail::Stream(events) = error.detail {
        return whole(200, EVENT_STREAM, events);
    }
    let mut response = whole(error.status, JSON, json(&error).to_string());
    let header = match (error.status, error.detail) {
        (401, _) => Some((WWW_AUTHENTICATE, "Bearer")),
        (429, _) => Some((RETRY_AFTER, "1")),
        (_, Detail::Allow(methods)) => Some((ALLOW, methods)),
        _ => None,
    };
    if let Some((name, value)) = header {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// The bytes of a last response, for a connection on which hyper has read no request.
pub(super) fn raw_refusal(error: &ApiError) -> String {
    let status = StatusCode::from_u16(error.status).expect("a status has three digits");
    let date = chrono::Utc::now().format("%a, %d %b %Y %H:%M:%S GMT");
    let body = openai::error(error).to_string();
    format!(
        "HTTP/1.1 {status}\r\nDate: {date}\r\nContent-Type: {JSON}\r\nCache-Control: no-store\r\n\
         Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn with_headers(content_type: &'static str, body: ResponseBody) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
