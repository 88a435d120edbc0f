//! The routes: checks a request's API key and method, and answers it or hands it to the model.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hyper::header::{AUTHORIZATION, ORIGIN};
use hyper::http::request::Parts;
use ring::digest::{SHA256, digest};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::api_error::ApiError;
use super::completion::Route;
use super::openai;
use super::parser::Unparsed;
use super::shared::Server;
use super::transport::{self, JSON, RequestBody, Response};

pub(super) async fn respond(
    server: &Server,
    head: &Parts,
    body: &mut RequestBody<'_>,
) -> Result<Response, ApiError> {
    let path = head.uri.path().trim_end_matches('/');
    let only = |methods: &'static str| {
        let is_allowed = methods.split(", ").any(|method| method == head.method);
        is_allowed.then_some(()).ok_or_else(|| ApiError::wrong_method(path, methods))
    };
    if path != "/health" {
        authorize(server, head)?;
    }
    if let Some(route) = openai::ROUTES.iter().find(|route| route.path == path) {
        only("POST")?;
        return complete(server, route, body).await;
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
        "/v1/models" => json!({"object": "list", "data": [openai::model(server)]}),
        _ => match path.strip_prefix("/v1/models/") {
            Some(id) if id == name || percent_decoded(id) == name.as_bytes() => {
                openai::model(server)
            }
            Some(_) => {
                Err(ApiError::new(404, "model_not_found", format!("the only model is {name}")))?
            }
            None => {
                let message = format!("there is nothing at {}", head.uri.path());
                Err(ApiError::new(404, "unknown_url", message))?
            }
        },
    };
    only("GET, HEAD")?;
    Ok(transport::whole(200, JSON, json.to_string()))
}

/// The request is cancelled as soon as this future or its response is dropped.
async fn complete(
    server: &Server,
    route: &'static Route,
    body: &mut RequestBody<'_>,
) -> Result<Response, ApiError> {
    let body = body.read().await?;
    let arrived = Instant::now();
    let permit = Arc::clone(&server.permits).try_acquire_owned().map_err(|_| {
        ApiError::new(429, "queue_full", "the queue is full; try again, or raise --queue")
    })?;
    let (reply_to, prepared) = oneshot::channel();
    let _ = server.to_parser.send(Unparsed { route, body, permit, reply_to });
    let (prepared, permit) = prepared.await.map_err(|_| ApiError::stopping())??;
    prepared.respond(permit, arrived).await
}

fn authorize(server: &Server, head: &Parts) -> Result<(), ApiError> {
    // Comparing digests takes a time that says nothing of the key.
    let hash = |key: &[u8]| digest(&SHA256, key).as_ref().to_vec();
    match &server.settings.api_key {
        Some(key) if bearer_token(head).map(hash) != Some(hash(key.as_bytes())) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            Err(ApiError::new(401, "invalid_api_key", message))
        }
        // Any page that the user opens can reach loopback.
        None if head.headers.contains_key(ORIGIN) => {
            Err(ApiError::new(403, "origin_not_allowed", "requests from web pages need --api-key"))
        }
        _ => Ok(()),
    }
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
