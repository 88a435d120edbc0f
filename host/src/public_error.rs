//! What a server may tell its clients of an [`Error`]. They can see neither its files nor its flags.

use forebay_driver::engine::EngineError;
#[cfg(feature = "text")]
use forebay_text::TextError;

use crate::error::{Cause, Error, ErrorKind};

/// A prompt that is longer than the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextOverflow {
    /// The prompt's tokens, unless the tokenizer stopped at the end of the context.
    pub tokens: Option<usize>,
    /// The most tokens in a sequence.
    pub context: usize,
}

impl Error {
    /// The numbers, if a prompt was refused for passing the context.
    pub fn context_overflow(&self) -> Option<ContextOverflow> {
        match *self.cause() {
            Cause::Engine(EngineError::ContextFull { tokens, context }) => {
                Some(ContextOverflow { tokens: Some(tokens), context: context as usize })
            }
            #[cfg(feature = "text")]
            Cause::Text(TextError::TooManyTokens { max }) => {
                Some(ContextOverflow { tokens: None, context: max })
            }
            _ => None,
        }
    }

    /// Why a request failed, in words for a remote client: with no path and no command-line flag.
    pub fn public_message(&self) -> String {
        match self.cause() {
            #[cfg(feature = "text")]
            Cause::Text(TextError::Template { reason, .. }) => {
                format!("the chat template failed: {reason}")
            }
            #[cfg(feature = "text")]
            Cause::Text(TextError::NoChatTemplate) => {
                "this model has no chat template, and can only continue a text".into()
            }
            #[cfg(feature = "text")]
            Cause::Text(TextError::Encoding { .. } | TextError::NoRoom { .. }) => {
                self.without_flags()
            }
            #[cfg(feature = "text")]
            Cause::Grammar(_) => self.without_flags(),
            #[cfg(feature = "text")]
            Cause::Processor(cause) if cause.is::<forebay_text::GrammarError>() => {
                self.without_flags()
            }
            Cause::Sample(_) => self.without_flags(),
            Cause::Engine(EngineError::Device(_)) | Cause::PlanFile(_) => FAILED.into(),
            _ if self.kind() == ErrorKind::Usage => self.without_flags(),
            _ => FAILED.into(),
        }
    }

    /// For the operator's log: what [`public_message`](Self::public_message) leaves out, if that
    /// could help. It quotes nothing of the request.
    pub fn private_message(&self) -> Option<String> {
        match self.cause() {
            #[cfg(feature = "text")]
            Cause::Text(TextError::Template { path, .. }) => {
                Some(format!("the chat template is that of {}", path.display()))
            }
            _ => (self.public_message() == FAILED).then(|| self.to_string()),
        }
    }

    /// The first line is the cause, and the others are advice.
    fn without_flags(&self) -> String {
        let message = self.to_string();
        let mut lines = message.lines();
        let cause = lines.next();
        let advice = lines.filter(|line| !line.contains("--"));
        cause.into_iter().chain(advice).collect::<Vec<_>>().join("\n")
    }
}

const FAILED: &str = "the model could not be run";

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn a_client_is_told_no_path_and_no_flag() {
        let disk = Error::file("read", "/srv/secret/model.gguf")(io::ErrorKind::NotFound.into());
        let errors = [
            (disk, "could not be run", Some("/srv/secret")),
            (EngineError::OtherEngine { chip: 1 }.into(), "could not be run", Some("--engine")),
            (EngineError::ContextFull { tokens: 9, context: 8 }.into(), "9 tokens", None),
            (EngineError::UnknownToken { token: 9, last: 8 }.into(), "from 0 to 8", None),
            (Error::usage("too many\nraise --sequences"), "too many", None),
        ];
        for (error, public, private) in errors {
            let message = error.public_message();
            assert!(message.contains(public) && !message.contains(['/', '-']), "{message}");
            let logged = error.private_message();
            assert_eq!(logged.is_some(), private.is_some(), "{error}");
            assert!(logged.unwrap_or_default().contains(private.unwrap_or_default()), "{error}");
        }
    }
}
