//! Turning tokens into text as they come.

use super::Tokenizer;
use crate::error::Result;

/// Gives the text of a growing sequence of tokens. A character that spans several tokens comes whole, with the last.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the latest text, since a token's text can depend on what precedes it, and then those held back.
    tokens: Vec<u32>,
    /// Where those held back begin.
    held: usize,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, before: &[u32]) -> Self {
        Self { tokenizer, tokens: before.to_vec(), held: before.len() }
    }

    /// The text that `token` adds, which may be none yet. Special tokens have none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let text = self.held_text()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.held);
        self.held = self.tokens.len();
        Ok(text)
    }

    /// The text that was held back, with U+FFFD for a character that was never completed.
    pub fn finish(self) -> Result<String> {
        self.held_text()
    }

    fn held_text(&self) -> Result<String> {
        let (given, held) = self.tokens.split_at(self.held);
        match self.tokenizer.decode(&self.tokens)?.strip_prefix(&self.tokenizer.decode(given)?) {
            Some(text) => Ok(text.to_owned()),
            // One bad byte token spoils the whole run of them, but what has been given stands.
            None => self.tokenizer.decode(held),
        }
    }
}
