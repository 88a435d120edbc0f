//! HTTP requests about one repository: redirects, the token, retries and the meaning of a status.
//!
//! Redirects are followed here, so that the token goes to the hub's own origin and no other.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::error::HubError;
use super::settings::Settings;

/// How often in a row something may fail without progress.
pub(super) const MAX_ATTEMPTS: u32 = 5;
const MAX_REDIRECTS: u32 = 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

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
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(settings.proxy.clone())
            .user_agent(concat!("forebay/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout)
            .build();
        Self { settings, repo, agent: config.new_agent() }
    }

    /// Asks for a page of the API, waiting out a busy server.
    pub fn get(&self, url: &str) -> Result<Response<Body>, HubError> {
        self.request(url, None)
    }

    /// Asks for one byte or more of a file of `size` bytes, always by a bounded range. Returns the
    /// body and the range that it holds, which may end early, or be the whole file.
    pub fn get_part(
        &self,
        url: &str,
        part: Range<u64>,
        size: u64,
    ) -> Result<(impl Read + use<>, Range<u64>), HubError> {
        let start = part.start;
        let last = part.end.min(start.saturating_add(self.settings.max_range_bytes)) - 1;
        let response = self.request(url, Some(&format!("bytes={start}-{last}")))?;
        let range = header(&response, "content-range").unwrap_or_default();
        let stated_last = range
            .strip_prefix(&format!("bytes {start}-"))
            .and_then(|rest| rest.split('/').next()?.parse::<u64>().ok());
        let sent = match stated_last {
            _ if response.status() == 200 => 0..size,
            Some(stated) if stated >= start => start..stated.min(last) + 1,
            _ => {
                let reason = format!("the range {range:?} when asked for bytes {start} to {last}");
                return Err(HubError::BadAnswer { url: url.into(), reason });
            }
        };
        Ok((response.into_body().into_reader().take(sent.end - sent.start), sent))
    }

    fn request(&self, url: &str, range: Option<&str>) -> Result<Response<Body>, HubError> {
        let mut attempt = 1;
        loop {
            let (response, from_hub) = self.follow_redirects(url, range)?;
            let repo = self.repo.to_owned();
            let endpoint = self.settings.endpoint.clone();
            match response.status().as_u16() {
                200 | 206 => return Ok(response),
                408 | 429 | 500 | 502..=504 if attempt < MAX_ATTEMPTS => {
                    sleep(wait_asked_for(&response).unwrap_or(self.backoff(attempt)));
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
        for _ in 0..=MAX_REDIRECTS {
            let here = origin(&target).ok_or_else(|| bad_answer("a redirect to no address"))?;
            let is_hub = Some(&here) == origin(&self.settings.endpoint).as_ref();
            // Sizes, ranges and hashes are those of the file as it is stored.
            let mut request = self.agent.get(&target).header("accept-encoding", "identity");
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
                Some(location) => target = redirected(&here, &target, location),
                None => return Ok((response, is_hub)),
            }
        }
        Err(bad_answer("too many redirects"))
    }
}

pub(super) fn header<'r, B>(response: &'r Response<B>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// The hub says in `RateLimit` when a quota that is used up starts again: `"api";r=0;t=55`.
fn wait_asked_for<B>(response: &Response<B>) -> Option<Duration> {
    let quota = |key: &str| {
        let mut parameters = header(response, "ratelimit")?.split([';', ',']);
        parameters.find_map(|it| it.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let reset = quota("t=").filter(|_| response.status() == 429 && quota("r=") == Some(0));
    let seconds = reset.or_else(|| header(response, "retry-after")?.parse().ok())?;
    Some(Duration::from_secs(seconds).min(MAX_RETRY_AFTER))
}

/// Where `location` leads from `url`, whose origin is `here`.
fn redirected(here: &str, url: &str, location: &str) -> String {
    let path = url.get(here.len()..).and_then(|rest| rest.split('?').next()).unwrap_or_default();
    let has_scheme = location.split(['/', '?']).next().is_some_and(|first| first.contains(':'));
    match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{}{location}", here.split('/').next().unwrap_or_default()),
        [b'/', ..] => format!("{here}{location}"),
        [b'?', ..] => format!("{here}{path}{location}"),
        _ => format!("{here}{}/{location}", path.rsplit_once('/').map_or("", |split| split.0)),
    }
}

/// `scheme://host:port`.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme_str()?, url.authority()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_be_relative_in_any_way() {
        for (location, expected) in [
            ("http://b.test/c", "http://b.test/c"),
            ("//b.test/c", "https://b.test/c"),
            ("/c?to=http://d", "https://a.test/c?to=http://d"),
            ("c", "https://a.test/x/c"),
            ("?c", "https://a.test/x/y?c"),
        ] {
            assert_eq!(redirected("https://a.test", "https://a.test/x/y?z=/", location), expected);
        }
    }

    #[test]
    fn a_quota_that_is_used_up_is_waited_for_up_to_a_minute() {
        for (quota, seconds) in [("r=0;t=55", 55), ("r=0; t=290", 60), ("r=9;t=55", 2)] {
            let response = Response::builder().status(429).header("retry-after", "2");
            let response = response.header("ratelimit", format!("\"api\";{quota}")).body(());
            assert_eq!(wait_asked_for(&response.unwrap()), Some(Duration::from_secs(seconds)));
        }
    }
}
