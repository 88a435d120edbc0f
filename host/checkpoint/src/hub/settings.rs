//! Reads the hub's standard environment variables, with the precedence of `huggingface_hub`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use ureq::Proxy;
use ureq::http::Uri;

use super::error::HubError;

pub(super) const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

#[derive(Clone)]
pub(super) struct Settings {
    pub cache: PathBuf,
    /// Without a final slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    pub proxy: Option<Proxy>,
    /// How long a connection may stay silent.
    pub timeout: Duration,
    /// The first wait before another attempt. Each further one is twice as long.
    pub backoff: Duration,
    /// The most that one request asks for. The hub's storage answers 400 for tens of gigabytes.
    pub max_range_bytes: u64,
}

impl Settings {
    pub fn from_variables(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self, HubError> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().into_owned());
        let user_home = variable("HOME").map(PathBuf::from).or_else(env::home_dir);
        let path = |name: &str| {
            let path = variable(name)?.into_string();
            let path = path.map_or_else(PathBuf::from, |path| expanded(&path, &text).into());
            match (path.strip_prefix("~"), &user_home) {
                (Ok(rest), Some(home)) => Some(home.join(rest)),
                _ => Some(path),
            }
        };

        let user_cache = path("XDG_CACHE_HOME").or(user_home.as_ref().map(|at| at.join(".cache")));
        let home = path("HF_HOME").or(user_cache.map(|cache| cache.join("huggingface")));
        let in_home = |name: &str| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));

        let is_on = |value: String| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase());
        // A variable is the only way to give a token on purpose, so that one is still sent.
        let token_file = path("HF_TOKEN_PATH")
            .or(in_home("token"))
            .filter(|_| !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on));
        let token = text("HF_TOKEN")
            .or(text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| fs::read_to_string(token_file?).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        if !endpoint
            .parse::<Uri>()
            .is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
        {
            let reason = format!("{endpoint:?} is not an http:// or https:// address");
            return Err(HubError::Setting { name: "HF_ENDPOINT", reason });
        }

        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map(|value| {
            value.parse::<std::num::NonZeroU32>().map_err(|_| HubError::Setting {
                name: "HF_HUB_DOWNLOAD_TIMEOUT",
                reason: format!("{value:?} is not a number of seconds"),
            })
        });
        Ok(Self {
            cache: cache.ok_or(HubError::NoCache)?,
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
            offline: text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
            proxy: Proxy::try_from_env(),
            timeout: Duration::from_secs(seconds.transpose()?.map_or(30, |s| s.get().into())),
            backoff: Duration::from_millis(500),
            max_range_bytes: 1 << 30,
        })
    }
}

/// With `$NAME` and `${NAME}` replaced where that variable is set, as by Python's `expandvars`.
fn expanded(path: &str, lookup: &dyn Fn(&str) -> Option<String>) -> String {
    let mut parts = path.split('$');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |path, part| {
        let end = part.find(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or(part.split_at(end.unwrap_or(part.len())));
        match Some(name).filter(|name| !name.is_empty()).and_then(lookup) {
            Some(value) => format!("{path}{value}{rest}"),
            None => format!("{path}${part}"),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings, HubError> {
        Settings::from_variables(&|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables =
            [("HOME", "/u"), ("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/h"), ("HF_HUB_CACHE", "/c")];
        let expected = ["/u/.cache/huggingface/hub", "/x/huggingface/hub", "/u/h/hub", "/c"];
        for (last, cache) in expected.iter().enumerate() {
            assert_eq!(read(&variables[..=last]).unwrap().cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn the_token_variable_wins_over_the_token_file() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("token"), "from-file\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(read(&[home, ("HF_TOKEN", "")]).unwrap().token.unwrap(), "from-file");
        assert_eq!(read(&[home, ("HF_TOKEN", "set")]).unwrap().token.unwrap(), "set");
        let private = ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
        assert_eq!(read(&[home, private]).unwrap().token, None);
        assert_eq!(read(&[home, private, ("HF_TOKEN", "set")]).unwrap().token.unwrap(), "set");
    }

    #[test]
    fn variables_in_a_path_are_expanded_if_they_are_set() {
        let settings = read(&[("DISK", "/d"), ("HF_HUB_CACHE", "$DISK${DISK}x/$UNSET/$")]);
        assert_eq!(settings.unwrap().cache, PathBuf::from("/d/dx/$UNSET/$"));
    }

    #[test]
    fn switches_and_addresses_are_read_or_refused_by_name() {
        let with = |name, value| read(&[("HOME", "/u"), (name, value)]);
        assert!(with("HF_HUB_OFFLINE", "true").unwrap().offline);
        assert!(!with("HF_HUB_OFFLINE", "0").unwrap().offline);
        assert_eq!(with("HF_ENDPOINT", "https://a.test/").unwrap().endpoint, "https://a.test");
        assert!(with("HF_ENDPOINT", "a.test").err().unwrap().to_string().contains("HF_ENDPOINT"));
    }
}
