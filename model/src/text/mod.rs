//! From text to tokens and back.

mod python;
mod stream;
mod template;

use std::fmt;
use std::path::Path;

pub use stream::TextStream;
use template::ChatTemplate;
use tokenizers::AddedToken;

use crate::error::{Error, Result, refuse};
use crate::json::{Object, read_text};

/// A model's `tokenizer.json`, with its chat template. [`Source::tokenizer`](crate::Source::tokenizer) reads one.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
}

impl Tokenizer {
    /// `settings` is `tokenizer_config.json`, and `special_tokens` is `special_tokens_map.json`.
    pub(crate) fn read(
        path: &Path,
        settings: &Object,
        special_tokens: &Object,
        template: Option<&Path>,
    ) -> Result<Self> {
        let invalid = |why| Error::BadInput(format!("cannot read {}: {why}", path.display()));
        let mut inner: tokenizers::Tokenizer = read_text(path)?.parse().map_err(invalid)?;
        // Some files keep these settings from training, and a prompt must be neither cut nor padded.
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        let mut added = added_tokens(settings)?;
        added.retain(|token| inner.token_to_id(&token.content).is_none());
        inner.add_tokens(added).map_err(invalid)?;
        Ok(Self { inner, template: ChatTemplate::read(settings, special_tokens, template)? })
    }

    /// The tokens of plain text, with those that the tokenizer puts around a text, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// Whether the model has a chat template, as those tuned on instructions do.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a conversation, given as pairs of role and content, up to where the assistant's answer begins.
    pub fn encode_chat(&self, messages: &[(&str, &str)]) -> Result<Vec<u32>> {
        let Some(template) = &self.template else { refuse!("the model has no chat template") };
        // The template writes BOS itself, if the model wants it.
        self.ids(&template.render(messages)?, false)
    }

    /// Turns tokens into text as they come. `before` is what they continue, if anything: some tokenizers drop the
    /// space that begins a text.
    pub fn text_stream(&self, before: &[u32]) -> TextStream<'_> {
        TextStream::new(self, before)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        match self.inner.encode_fast(text, add_special_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(why) => refuse!("the tokenizer cannot encode the prompt: {why}"),
        }
    }

    /// The text of tokens, without the special ones.
    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner
            .decode(tokens, true)
            .or_else(|why| refuse!("the tokenizer cannot decode {tokens:?}: {why}"))
    }
}

/// The tokens that `tokenizer_config.json` adds, in the order of their ids. `tokenizer.json` may lack some.
fn added_tokens(settings: &Object) -> Result<Vec<AddedToken>> {
    let table = settings.object("added_tokens_decoder")?.unwrap_or_default();
    let mut ids: Vec<&str> = table.keys().collect();
    ids.sort_by_key(|id| (id.len(), *id));
    let token = |id| {
        let token = table.required(id, Object::object)?;
        let special = token.flag("special")?.unwrap_or(false);
        Ok(AddedToken::from(token.text("content")?.unwrap_or_default(), special)
            .normalized(token.flag("normalized")?.unwrap_or(!special))
            .lstrip(token.flag("lstrip")?.unwrap_or(false))
            .rstrip(token.flag("rstrip")?.unwrap_or(false))
            .single_word(token.flag("single_word")?.unwrap_or(false)))
    };
    ids.into_iter().map(token).collect()
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("template", &self.template).finish_non_exhaustive()
    }
}
