//! Chat templates: finding a model's, and rendering it as transformers does.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::Value;
use serde_json::Value as Json;

use super::python;
use crate::error::{Result, refuse};
use crate::json::{Object, read_text};

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Debug)]
pub(super) struct ChatTemplate {
    source: String,
    special_tokens: BTreeMap<&'static str, String>,
}

impl ChatTemplate {
    /// A `chat_template.jinja` wins over the template in `settings`.
    pub fn read(settings: &Object, token_map: &Object, file: Option<&Path>) -> Result<Option<Self>> {
        let source = match file {
            Some(file) => read_text(file)?,
            None => match settings.typed(
                "chat_template",
                "a template, or a list with one named default",
                usual,
            )? {
                Some(source) => source.to_owned(),
                None => return Ok(None),
            },
        };
        let mut special_tokens = BTreeMap::new();
        for (json, name) in
            [token_map, settings].into_iter().flat_map(|json| SPECIAL_TOKENS.map(|name| (json, name)))
        {
            if let Some(token) =
                json.typed(name, "a token", |token| token.as_str().or(token["content"].as_str()))?
            {
                special_tokens.insert(name, token.to_owned());
            }
        }
        Ok(Some(Self { source, special_tokens }))
    }

    pub fn render(&self, messages: &[(&str, &str)]) -> Result<String> {
        let message =
            |&(role, content): &(&str, &str)| Value::from_pairs([("role", role), ("content", content)]);
        let variables = [
            ("messages", messages.iter().map(message).collect()),
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ];
        let tokens = self.special_tokens.iter().map(|(&name, token)| (name, Value::from(token)));
        python::render(&self.source, Value::from_pairs(tokens.chain(variables)))
            .or_else(|why| refuse!("the chat template failed: {why}"))
    }
}

/// The template for a chat without tools.
fn usual(templates: &Json) -> Option<&str> {
    match templates {
        Json::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        single => single.as_str(),
    }
}
