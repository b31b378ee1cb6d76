//! Printing the answer on standard output, token by token.

use std::io::{self, Write};

use ferrofuse_model::TextStream;

use crate::failure::Result;

pub enum Printer<'a> {
    Text(TextStream<'a>),
    /// Ids as `--tokens` takes them.
    Ids {
        separator: &'static str,
    },
}

impl Printer<'_> {
    pub fn ids() -> Self {
        Self::Ids { separator: "" }
    }

    /// An EOS token is among the ids, but is no part of the text.
    pub fn push(&mut self, token: u32, is_eos: bool) -> Result<()> {
        match self {
            Self::Text(_) if is_eos => Ok(()),
            Self::Text(stream) => print(&stream.push(token)?),
            Self::Ids { separator } => print(&format!("{}{token}", std::mem::replace(separator, ","))),
        }
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Text(stream) => print(&(stream.finish()? + "\n")),
            Self::Ids { .. } => print("\n"),
        }
    }
}

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}
