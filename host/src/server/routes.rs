//! The routes: checks a request's API key and method, and answers it or hands it to the model.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hyper::header::{AUTHORIZATION, HeaderValue, ORIGIN};
use hyper::http::request::Parts;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::api_error::ApiError;
use super::completion::Route;
use super::parser::Unparsed;
use super::request_log::Record;
use super::settings::Settings;
use super::shared::Server;
use super::transport::{self, JSON, RequestBody, Response};
use super::{anthropic, cors, openai, responses};

/// The routes that do not run the model, for a 404's list.
const GET_ROUTES: &str = "/v1/models, /v1/models/NAME, /health, /metrics";

pub(super) async fn respond(
    server: &Server,
    head: &Parts,
    body: &mut RequestBody<'_>,
    record: &Rc<Record>,
) -> Result<Response, ApiError> {
    if let Some(response) = cors::preflight(&server.settings.cors_origins, head) {
        return Ok(response);
    }
    let path = unversioned(head.uri.path());
    let only = |methods: &'static str| {
        let is_allowed = methods.split(", ").any(|method| method == head.method);
        is_allowed.then_some(()).ok_or_else(|| ApiError::wrong_method(head.uri.path(), methods))
    };
    if path != "/health" {
        authorize(server, head)?;
    }
    if let Some(route) = model_routes().find(|route| unversioned(route.path) == path) {
        only("POST")?;
        return complete(server, route, body, record).await;
    }
    let name = &server.settings.model_name;
    let json = match path {
        "/metrics" => {
            only("GET, HEAD")?;
            server.metrics().free_heap_bytes = server.heap.unused();
            let text = server.metrics().to_string();
            return Ok(transport::whole(200, "text/plain; version=0.0.4", text));
        }
        "/health" if server.is_healthy.load(Ordering::Relaxed) => json!({"status": "ok"}),
        "/health" => Err(ApiError::new(503, "restarting", "the board is restarting"))?,
        "/models" => json!({"object": "list", "data": [openai::model(server)]}),
        _ => match path.strip_prefix("/models/") {
            Some(id) if id == name || percent_decoded(id) == name.as_bytes() => {
                openai::model(server)
            }
            Some(_) => {
                Err(ApiError::new(404, "model_not_found", format!("the only model is {name}")))?
            }
            None => Err(not_found(head.uri.path()))?,
        },
    };
    only("GET, HEAD")?;
    Ok(transport::whole(200, JSON, json.to_string()))
}

fn model_routes() -> impl Iterator<Item = &'static Route> {
    [&openai::ROUTES[..], &responses::ROUTES, &anthropic::ROUTES].into_iter().flatten()
}

/// How the client of this request expects an error.
pub(super) fn error_form(head: &Parts) -> fn(&ApiError) -> Value {
    let is_anthropic = unversioned(head.uri.path()).starts_with("/messages")
        || head.headers.contains_key("anthropic-version");
    if is_anthropic { anthropic::error } else { openai::error }
}

/// A client's base URL may lack `/v1`, so every route answers with and without it.
fn unversioned(path: &str) -> &str {
    let rest = path.strip_prefix("/v1").filter(|rest| rest.starts_with('/'));
    rest.unwrap_or(path).trim_end_matches('/')
}

fn not_found(path: &str) -> ApiError {
    let posts = model_routes().map(|route| route.path).collect::<Vec<_>>().join(", ");
    let message = format!(
        "there is nothing at {path:.128}; the routes are POST {posts}, and GET {GET_ROUTES}"
    );
    ApiError::new(404, "unknown_url", message)
}

/// The request is cancelled as soon as this future or its response is dropped.
async fn complete(
    server: &Server,
    route: &'static Route,
    body: &mut RequestBody<'_>,
    record: &Rc<Record>,
) -> Result<Response, ApiError> {
    let body = body.read().await?;
    let arrived = Instant::now();
    let permit =
        Arc::clone(&server.permits).try_acquire_owned().map_err(|_| ApiError::queue_full())?;
    let (reply_to, prepared) = oneshot::channel();
    let _ = server.to_parser.send(Unparsed { route, body, permit, reply_to });
    let (prepared, permit) = prepared.await.map_err(|_| ApiError::stopping())??;
    prepared.respond(permit, arrived, record).await
}

fn authorize(server: &Server, head: &Parts) -> Result<(), ApiError> {
    let Settings { api_key, cors_origins, .. } = &server.settings;
    // Comparing digests takes a time that says nothing of the key.
    let hash = |key: &[u8]| digest(&SHA256, key).as_ref().to_vec();
    let given = [bearer_token(head), head.headers.get("x-api-key").map(HeaderValue::as_bytes)];
    let is_given =
        |key: &str| given.into_iter().flatten().any(|it| hash(it) == hash(key.as_bytes()));
    let is_from_other_page =
        head.headers.contains_key(ORIGIN) && cors::allowed_origin(cors_origins, head).is_none();
    let error = match api_key {
        Some(key) if !is_given(key) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` \
                           or `x-api-key: KEY`";
            ApiError::new(401, "invalid_api_key", message)
        }
        // Any page that the user opens can reach loopback.
        None if is_from_other_page => {
            ApiError::new(403, "origin_not_allowed", "this web page may not use the server")
        }
        _ => return Ok(()),
    };
    Err(if is_from_other_page {
        error.advising("--cors allows a web page's origin")
    } else {
        error
    })
}

fn bearer_token(head: &Parts) -> Option<&[u8]> {
    let value = head.headers.get_all(AUTHORIZATION).iter().next_back()?;
    let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

fn percent_decoded(path: &str) -> Vec<u8> {
    let mut parts = path.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let byte = part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(byte.unwrap_or(b'%'));
        bytes.extend(part.bytes().skip(if byte.is_some() { 2 } else { 0 }));
    }
    bytes
}
