//! HTTP requests about one repository: redirects, the token, retries and the meaning of a status.
//!
//! Redirects are followed here, so that the token goes to the hub's own origin and no other.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::HubError;
use super::settings::Settings;

/// How often in a row something may fail without progress.
pub(super) const ATTEMPTS: u32 = 5;
const MOST_REDIRECTS: u32 = 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Client<'a> {
    pub settings: &'a Settings,
    pub repo: &'a str,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Self {
        #[allow(deprecated, reason = "the provider that rustls prefers needs a large C build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider)
            .build();
        let patience = Some(settings.patience);
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(settings.proxy.clone())
            .user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_per_read(patience)
            .timeout_per_write(patience)
            .build();
        Self { settings, repo, agent: config.new_agent() }
    }

    /// Asks for `url` from byte `offset` on, waiting out a busy server. The answer is a 200 or a 206.
    pub fn get(&self, url: &str, offset: u64) -> Result<Response<Body>, HubError> {
        self.request(url, (offset > 0).then(|| format!("bytes={offset}-")).as_deref())
    }

    /// As [`get`](Self::get), for one byte or more.
    pub fn get_part(
        &self,
        url: &str,
        part: std::ops::Range<u64>,
    ) -> Result<Response<Body>, HubError> {
        self.request(url, Some(&format!("bytes={}-{}", part.start, part.end - 1)))
    }

    fn request(&self, url: &str, range: Option<&str>) -> Result<Response<Body>, HubError> {
        let mut attempt = 1;
        loop {
            let (response, from_hub) = self.follow_redirects(url, range)?;
            let (repo, endpoint) = (self.repo.to_owned(), self.settings.endpoint.clone());
            match response.status().as_u16() {
                200 | 206 => return Ok(response),
                408 | 429 | 500 | 502..=504 if attempt < ATTEMPTS => {
                    let asked = header(&response, "retry-after").and_then(|s| s.parse().ok());
                    let asked = asked.map(|s| Duration::from_secs(s).min(LONGEST_RETRY_AFTER));
                    sleep(asked.unwrap_or(self.backoff(attempt)));
                }
                _ if header(&response, "x-error-code") == Some("GatedRepo") => {
                    return Err(self.gated());
                }
                status @ (401 | 403 | 404) if from_hub => {
                    return Err(HubError::NoSuchRepository { repo, endpoint, status });
                }
                status => return Err(HubError::Status { url: url.into(), status }),
            }
            attempt += 1;
        }
    }

    /// The wait after `failures` failures in a row.
    pub fn backoff(&self, failures: u32) -> Duration {
        self.settings.backoff * (1 << failures) / 2
    }

    pub fn gated(&self) -> HubError {
        HubError::Gated { repo: self.repo.into(), endpoint: self.settings.endpoint.clone() }
    }

    /// The last answer, and whether the hub itself gave it.
    fn follow_redirects(
        &self,
        url: &str,
        range: Option<&str>,
    ) -> Result<(Response<Body>, bool), HubError> {
        // Errors name the first address only: later ones carry signatures.
        let bad_answer =
            |reason: &str| HubError::BadAnswer { url: url.into(), reason: reason.into() };
        let mut target = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            let here = origin(&target).ok_or_else(|| bad_answer("a redirect to no address"))?;
            let is_hub = Some(&here) == origin(&self.settings.endpoint).as_ref();
            let mut request = self.agent.get(&target);
            if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response = request.call().map_err(|cause| HubError::Unreachable {
                url: url.into(),
                reason: cause.to_string(),
            })?;
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(path) if path.starts_with('/') => target = format!("{here}{path}"),
                Some(address) => target = address.into(),
                None => return Ok((response, is_hub)),
            }
        }
        Err(bad_answer("too many redirects"))
    }
}

pub(super) fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// `scheme://host:port`.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme_str()?, url.authority()?))
}
