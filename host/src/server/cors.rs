//! Cross-origin resource sharing (CORS): lets the web pages of chosen origins call the server.

use std::str::FromStr;

use hyper::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, HeaderValue, ORIGIN, VARY,
};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Uri};

use super::transport::{self, Response};

/// An origin as a browser sends it, or `*` for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin(String);

impl Origin {
    pub fn is_any(&self) -> bool {
        self.0 == "*"
    }
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "*" {
            return Ok(Self(text.to_owned()));
        }
        let uri = text.to_ascii_lowercase().parse::<Uri>().ok();
        let origin = uri.and_then(|uri| {
            let scheme = uri.scheme_str()?;
            let authority = uri.authority()?.as_str();
            // A browser leaves the default port out.
            let authority = match (scheme, uri.port_u16()) {
                ("http", Some(80)) | ("https", Some(443)) => uri.host()?,
                _ => authority,
            };
            let is_bare = uri.path_and_query()? == "/" && !authority.contains(['*', '@', ',']);
            is_bare.then(|| Self(format!("{scheme}://{authority}")))
        });
        origin.ok_or("give a scheme and a host with no path, such as http://localhost:3000, or *")
    }
}

/// The request's origin, if it is one of `allowed`.
pub(super) fn allowed_origin<'a>(allowed: &[Origin], head: &'a Parts) -> Option<&'a HeaderValue> {
    let origin = head.headers.get(ORIGIN)?;
    allowed.iter().any(|it| it.is_any() || it.0 == *origin).then_some(origin)
}

/// The response to an allowed origin's preflight. That never carries the key.
pub(super) fn preflight(allowed: &[Origin], head: &Parts) -> Option<Response> {
    allowed_origin(allowed, head)?;
    if head.method != Method::OPTIONS || !head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD) {
        return None;
    }
    let mut response = transport::no_content();
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST"));
    headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    // A wildcard would not cover `Authorization`.
    if let Some(names) = head.headers.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    // Chrome asks before a public page may reach loopback.
    if head.headers.contains_key("access-control-request-private-network") {
        headers.insert("access-control-allow-private-network", HeaderValue::from_static("true"));
    }
    Some(response)
}

/// Lets the page read a response, be it an answer, a stream or an error.
pub(super) fn add_headers(allowed: &[Origin], head: &Parts, headers: &mut HeaderMap) {
    if !allowed.is_empty() {
        headers.insert(VARY, HeaderValue::from_static("Origin"));
    }
    if let Some(origin) = allowed_origin(allowed, head) {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After"));
    }
}
