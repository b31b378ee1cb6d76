//! The `.file` and `.loc` directives, which tie instructions to source lines.

use std::collections::{HashMap, HashSet};

use super::lexer::{Lexer, Token};
use crate::Error;

/// The most files in an instruction's trail, and how many `.loc` lines back to look for them.
const TRAIL: usize = 4;
const REACH: usize = 200;

#[derive(Default)]
pub struct Lines {
    files: HashMap<u32, String>,
    /// The file and line of each `.loc`.
    locs: Vec<(u32, u32)>,
}

impl Lines {
    /// Reads the rest of a `.file` directive on `line`.
    pub(super) fn file(&mut self, lexer: &mut Lexer<'_>, line: u32) -> Result<(), Error> {
        let index = lexer.count()?;
        while let Token::Text(path) = lexer.peek() {
            self.files.insert(index, path.to_owned());
            lexer.take();
        }
        lexer.skip_line(line);
        Ok(())
    }

    /// Reads the rest of a `.loc` directive on `line`.
    pub(super) fn loc(&mut self, lexer: &mut Lexer<'_>, line: u32) -> Result<(), Error> {
        self.locs.push((lexer.count()?, lexer.count()?));
        lexer.skip_line(line);
        Ok(())
    }

    /// The `.loc` lines so far.
    pub fn count(&self) -> usize {
        self.locs.len()
    }

    /// The last of the first `count` source lines, and then the latest line of each other file before it.
    /// Line 0 is no line, and Rust's own library says nothing of where a kernel is.
    pub fn up_to(&self, count: usize) -> impl Iterator<Item = (String, u32)> {
        let mut seen = HashSet::new();
        (self.locs[..count].iter().rev().take(REACH))
            .filter(move |&&(file, line)| line > 0 && seen.insert(file))
            .filter_map(|(file, line)| Some((self.files.get(file)?.clone(), *line)))
            .enumerate()
            .filter(|(place, (path, _))| *place == 0 || !path.contains("library/core/"))
            .map(|(_, line)| line)
            .take(1 + TRAIL)
    }
}
