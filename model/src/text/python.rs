//! Jinja as transformers sets it up in Python, which is what published templates are written for.

use std::ffi::CString;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

/// The most instructions that a template may run, so that one with an endless loop fails.
const FUEL: u64 = 100_000_000;

pub(super) fn render(source: &str, variables: Value) -> Result<String, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", tojson);
    // `None` is iterable in minijinja, and templates ask so as to learn whether there are tools.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.render_named_str(
        "chat_template",
        &without_generation_tags(&source.replace("\r\n", "\n")),
        variables,
    )
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// `{% generation %}` marks the assistant's text for training, and otherwise renders its body.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |block: &str| {
        let tag = block.split_once("%}").map_or("", |(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            "generation" => block.replacen(tag, "if true", 1),
            "endgeneration" => block.replacen(tag, "endif", 1),
            _ => block.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// The local time, in the C library's notation, which Python uses too.
fn strftime_now(format: &str) -> Result<String, Error> {
    let format = CString::new(format).map_err(|_| failure("the format holds a NUL"))?;
    let mut text = vec![0u8; 64 + 32 * format.count_bytes()];
    // SAFETY: zeros are a valid `tm`, every pointer is to a live value of its type, and `strftime` writes at most
    // `text.len()` bytes.
    let len = unsafe {
        let (now, mut local) = (libc::time(std::ptr::null_mut()), std::mem::zeroed());
        libc::localtime_r(&now, &mut local);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &local)
    };
    Ok(String::from_utf8_lossy(&text[..len]).into_owned())
}

/// Python's `json.dumps`, whose spaces and escapes differ from those of Jinja's own filter.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|spaces| " ".repeat(spaces.min(64)));
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()],
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style =
        Json { indent, separators, ensure_ascii: flag("ensure_ascii")?, sort_keys: flag("sort_keys")? };
    options.assert_all_used()?;
    style.dump(value, 0)
}

struct Json {
    indent: Option<String>,
    /// What follows an item, and what follows a key.
    separators: [String; 2],
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Json {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            _ if depth > 100 => Err(failure("the value is nested too deeply for JSON")),
            ValueKind::None => Ok("null".to_owned()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => Ok(value.to_string()),
            ValueKind::String => Ok(self.quote(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                Ok(format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok(self.quote(&key.to_string()) + &self.separators[1] + &item)
                };
                Ok(format!("{{{}}}", self.join(keys.iter().map(entry).collect::<Result<_, Error>>()?, depth)))
            }
            other => Err(failure(format!("a value of the kind {other} cannot be written as JSON"))),
        }
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.separators[0]);
        };
        let [outer, inner] = [depth, depth + 1].map(|depth| format!("\n{}", indent.repeat(depth)));
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.separators[0])))
    }

    fn quote(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| {
            if unit < 127 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") }
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
