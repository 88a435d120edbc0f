//! The one error type that callers see. It wraps the error of each crate below, which has the
//! numbers.

use std::io;
use std::path::PathBuf;

use forebay_checkpoint::CheckpointError;
use forebay_driver::device::DeviceError;
use forebay_driver::engine::EngineError;
use forebay_driver::pager::PagerError;
use forebay_models::ModelError;
use forebay_planner::PlanError;
use forebay_planner::plan_file::{PlanFileError, PlanFileErrorKind};
use forebay_shared::size::Size;

use crate::sampler::{ProcessorError, SampleError};

/// Why a model could not be opened or run. The message names the cause, then what to do about it.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

/// What a caller might do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file is bad, or the board, the disk or the network failed.
    Failed,
    /// An option or a prompt has no meaning for this model or board.
    Usage,
    /// The model does not fit a budget. The message gives the smallest that would do.
    DoesNotFit,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[cfg(feature = "hub")]
    #[error(transparent)]
    Hub(#[from] forebay_checkpoint::hub::HubError),
    #[cfg(feature = "text")]
    #[error(transparent)]
    Text(#[from] forebay_text::TextError),
    #[cfg(feature = "text")]
    #[error(transparent)]
    Grammar(#[from] forebay_text::GrammarError),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error("{model}{} {error}", if error.is_shortfall() { "" } else { ":" })]
    Plan { model: String, error: PlanError },
    #[error(transparent)]
    PlanFile(#[from] PlanFileError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Sample(#[from] SampleError),
    #[error("{0}")]
    Processor(#[source] ProcessorError),
    #[error("could not {verb} {}: {source}", .path.display())]
    File { verb: &'static str, path: PathBuf, source: io::Error },
    #[error(
        "experts for {rows} rows do not fit in {given} of {tier}\ngive it at least {needs}, or take fewer rows at a time"
    )]
    TooSmall { rows: u32, tier: &'static str, given: Size, needs: Size },
    #[error("{0}")]
    Usage(String),
}

impl Error {
    /// What a board's image lacks, if that is the cause.
    #[cfg(feature = "cli")]
    pub(crate) fn not_in_image(&self) -> Option<String> {
        match &*self.0 {
            Cause::Engine(EngineError::Device(DeviceError::Lacks { what, .. })) => {
                Some(what.clone())
            }
            _ => None,
        }
    }

    /// Whether a prompt was refused while it was tokenized, for passing the context.
    #[cfg(feature = "cli")]
    pub(crate) fn is_too_many_tokens(&self) -> bool {
        matches!(self.cause(), Cause::Text(forebay_text::TextError::TooManyTokens { .. }))
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        match self.cause() {
            Cause::Plan { error, .. } if error.is_shortfall() => ErrorKind::DoesNotFit,
            Cause::PlanFile(PlanFileError {
                reason: PlanFileErrorKind::DoesNotFit { .. }, ..
            }) => ErrorKind::DoesNotFit,
            Cause::TooSmall { .. } => ErrorKind::DoesNotFit,
            #[cfg(feature = "text")]
            Cause::Text(forebay_text::TextError::NoRoom { .. }) => ErrorKind::DoesNotFit,
            #[cfg(feature = "text")]
            Cause::Text(forebay_text::TextError::TooManyTokens { .. }) => ErrorKind::Usage,
            #[cfg(feature = "text")]
            Cause::Grammar(forebay_text::GrammarError::NoRoom) => ErrorKind::DoesNotFit,
            #[cfg(feature = "text")]
            Cause::Grammar(_) => ErrorKind::Usage,
            Cause::Usage(_)
            | Cause::PlanFile(PlanFileError {
                reason:
                    PlanFileErrorKind::OtherFlag { .. }
                    | PlanFileErrorKind::OtherRouting(_)
                    | PlanFileErrorKind::OtherKvType(_)
                    | PlanFileErrorKind::NoDraft
                    | PlanFileErrorKind::FewerSequences(_),
                ..
            })
            | Cause::Sample(
                SampleError::Temperature(_)
                | SampleError::TopP(_)
                | SampleError::MinP(_)
                | SampleError::RepetitionPenalty(_)
                | SampleError::Penalty { .. },
            )
            | Cause::Engine(
                EngineError::UnknownToken { .. }
                | EngineError::ContextFull { .. }
                | EngineError::NoMatrixUnit { .. }
                | EngineError::TransposedExperts
                | EngineError::Device(
                    DeviceError::UnknownBoard { .. }
                    | DeviceError::Isa { .. }
                    | DeviceError::UnknownEngine { .. }
                    | DeviceError::NoEngine { .. }
                    | DeviceError::GpuNotNative { .. },
                )
                | EngineError::Pager(PagerError::UnknownReader(_)),
            ) => ErrorKind::Usage,
            #[cfg(feature = "hub")]
            Cause::Hub(forebay_checkpoint::hub::HubError::NotAName(_)) => ErrorKind::Usage,
            _ => ErrorKind::Failed,
        }
    }

    /// Whether the board has failed, so that [`Session::restart`](crate::Session::restart) may help.
    pub fn is_board_failure(&self) -> bool {
        matches!(self.cause(), Cause::Engine(EngineError::Device(_)))
    }

    /// Whether a request's own logit bias, penalties or processors have failed it. A processor's
    /// error is the [`source`](std::error::Error::source).
    pub fn is_from_processor(&self) -> bool {
        use SampleError::{AllMasked, EditedNotFinite, UnknownForced};
        matches!(
            self.cause(),
            Cause::Processor(_) | Cause::Sample(AllMasked | EditedNotFinite | UnknownForced(_))
        )
    }

    pub(crate) fn cause(&self) -> &Cause {
        &self.0
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Cause::Usage(message.into()).into()
    }

    /// For `map_err`: names the file, and what was being done to it.
    pub(crate) fn file(
        verb: &'static str,
        path: impl Into<PathBuf>,
    ) -> impl FnOnce(io::Error) -> Self {
        move |source| Cause::File { verb, path: path.into(), source }.into()
    }
}

macro_rules! from_causes {
    ($($(#[$only:meta])* $error:ty $(as $through:ty)?,)*) => {$(
        $(#[$only])*
        #[doc(hidden)]
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                $(let error = <$through>::from(error);)?
                Self(Box::new(error.into()))
            }
        }
    )*};
}

from_causes! {
    Cause,
    #[cfg(feature = "hub")]
    forebay_checkpoint::hub::HubError,
    #[cfg(feature = "text")]
    forebay_text::TextError,
    #[cfg(feature = "text")]
    forebay_text::GrammarError,
    CheckpointError,
    ModelError,
    PlanFileError,
    EngineError,
    DeviceError as EngineError,
    PagerError as EngineError,
    SampleError,
}
