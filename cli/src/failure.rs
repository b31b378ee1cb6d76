//! Why a command failed, and the exit status that says so.

use std::fmt;
use std::process::ExitCode;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// The arguments, or the files that they name, are at fault.
    BadInput(String),
    /// Whoever read standard output has stopped, as `head` does.
    OutputClosed,
    Other(String),
}

/// Returns [`Failure::BadInput`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::failure::Failure::BadInput(format!($($message)+)))
    };
}
pub(crate) use refuse;

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if matches!(self, Self::BadInput(_)) { 2 } else { 1 })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadInput(message) | Self::Other(message) => f.write_str(message),
            Self::OutputClosed => f.write_str("standard output was closed before the result was written"),
        }
    }
}

impl From<ferrofuse::Error> for Failure {
    fn from(error: ferrofuse::Error) -> Self {
        if error.is_bad_input() { Self::BadInput(error.to_string()) } else { Self::Other(error.to_string()) }
    }
}

impl From<ferrofuse_model::Error> for Failure {
    fn from(error: ferrofuse_model::Error) -> Self {
        if error.is_bad_input() { Self::BadInput(error.to_string()) } else { Self::Other(error.to_string()) }
    }
}

impl From<ferrofuse::reference::Invalid> for Failure {
    fn from(error: ferrofuse::reference::Invalid) -> Self {
        Self::BadInput(error.to_string())
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::Other(error.to_string()),
        }
    }
}
