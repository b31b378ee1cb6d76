//! Reading the keys of a JSON file, with errors that name the file and the key.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result, refuse};

/// A JSON object. A key whose value is `null` counts as absent, except to [`has`](Self::has).
#[derive(Clone, Debug, Default)]
pub(crate) struct Object {
    file: String,
    /// The keys that lead to this object, each followed by a dot.
    path: String,
    entries: Map<String, Value>,
}

/// The text of a file, without the byte-order mark that editors on Windows add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(why) => refuse!("cannot read {}: {why}", path.display()),
    }
}

impl Object {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&path.display().to_string(), &read_text(path)?)
    }

    pub fn parse(file: &str, text: &str) -> Result<Self> {
        match serde_json::from_str(text) {
            Ok(entries) => Ok(Self { file: file.to_owned(), path: String::new(), entries }),
            Err(why) => refuse!("{file} is not a JSON object: {why}"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str).filter(|key| self.get(key).is_some())
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.get(key).filter(|value| !value.is_null())
    }

    /// Says that the value of `key` breaks `rule`.
    pub fn fault(&self, key: &str, rule: impl AsRef<str>) -> Error {
        const LONGEST: usize = 120;
        let mut value = self.entries.get(key).map_or("missing".to_owned(), Value::to_string);
        if value.len() > LONGEST {
            value.replace_range(value.floor_char_boundary(LONGEST).., "...");
        }
        Error::BadInput(format!("{}: `{}{key}` is {value}; {}", self.file, self.path, rule.as_ref()))
    }

    /// The value of `key`, if it is there. It is an error if `convert` does not find it to be `what`.
    pub fn typed<'a, T>(
        &'a self,
        key: &str,
        what: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let converted = |value| convert(value).ok_or_else(|| self.fault(key, format!("it must be {what}")));
        self.get(key).map(converted).transpose()
    }

    /// The result of `read` for a key that has no default.
    pub fn required<T>(&self, key: &str, read: impl FnOnce(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.fault(key, "it is required"))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    /// A whole number from 1 to `limit`.
    pub fn size(&self, key: &str, limit: usize) -> Result<Option<usize>> {
        let size =
            |value: &Value| value.as_f64().filter(|size| size.fract() == 0.0).map(|size| size as usize);
        self.typed(key, &format!("a whole number from 1 to {limit}"), |value| {
            size(value).filter(|size| (1..=limit).contains(size))
        })
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let nested = |entries: &Map<_, _>| Self {
            file: self.file.clone(),
            path: format!("{}{key}.", self.path),
            entries: entries.clone(),
        };
        Ok(self.typed(key, "an object", Value::as_object)?.map(nested))
    }

    /// All values, which must be objects.
    pub fn objects(&self) -> Result<Vec<Self>> {
        self.keys().map(|key| self.required(key, Self::object)).collect()
    }

    /// Adds the keys of `defaults` that are absent. `null` stays, unless it stands for an object.
    pub fn or(mut self, defaults: &Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if !self.has(key) || (value.is_object() && self.get(key).is_none()) {
                self.entries.insert(key.clone(), value.clone());
            }
        }
        self
    }
}
