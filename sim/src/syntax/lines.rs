//! The `.file` and `.loc` directives, which tie instructions to source lines.

use std::collections::HashMap;

use super::lexer::{Lexer, Token};
use crate::Error;

struct Frame {
    file: u32,
    line: u32,
    /// The call that this was inlined at.
    caller: Option<usize>,
}

#[derive(Default)]
pub struct Lines {
    files: HashMap<u32, String>,
    frames: Vec<Frame>,
    /// The latest frame at each file, line and column, which is what `inlined_at` refers to.
    latest: HashMap<[u32; 3], usize>,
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
        let position =
            |lexer: &mut Lexer<'_>| Ok::<_, Error>([lexer.count()?, lexer.count()?, lexer.count()?]);
        let here = position(lexer)?;
        let mut caller = None;
        while lexer.line() == line && lexer.peek() != Token::End {
            if lexer.take() == Token::Word("inlined_at") {
                let call = position(lexer)?;
                caller = Some(self.latest.get(&call).copied().unwrap_or_else(|| self.push(call, None)));
            }
        }
        self.push(here, caller);
        Ok(())
    }

    fn push(&mut self, position: [u32; 3], caller: Option<usize>) -> usize {
        self.latest.insert(position, self.frames.len());
        self.frames.push(Frame { file: position[0], line: position[1], caller });
        self.frames.len() - 1
    }

    /// The frame of the instructions that follow.
    pub(super) fn current(&self) -> Option<usize> {
        self.frames.len().checked_sub(1)
    }

    /// The file and line of a frame, and of each of its callers.
    pub fn stack(&self, frame: Option<usize>) -> Vec<(String, u32)> {
        std::iter::successors(frame, |&frame| self.frames[frame].caller)
            .map(|frame| &self.frames[frame])
            .filter(|frame| frame.line > 0)
            .filter_map(|frame| Some((self.files.get(&frame.file)?.clone(), frame.line)))
            .collect()
    }
}
