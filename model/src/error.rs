//! Why a model could not be read or run.

/// The result of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model could not be read or run. Each message names the file, key or tensor at fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or an argument is wrong, or asks for something that is not supported.
    #[error("{0}")]
    BadInput(String),
    /// The host or the GPU has too little free memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// Reading a file or downloading one failed.
    #[error("{0}")]
    Io(String),
    /// A call to `ferrofuse` failed.
    #[error(transparent)]
    Library(#[from] ferrofuse::Error),
}

impl Error {
    /// Whether the caller's files or arguments are at fault, and not the machine.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::BadInput(_) => true,
            Self::OutOfMemory(_) | Self::Io(_) => false,
            Self::Library(error) => error.is_bad_input(),
        }
    }
}

/// Returns [`Error::BadInput`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::error::Error::BadInput(format!($($message)+)))
    };
}
pub(crate) use refuse;
