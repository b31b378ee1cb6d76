//! Reading PTX text: its instructions, and the Rust lines that it came from.

use std::collections::HashMap;
use std::io::{self, Write};

/// The kernel crate's files, by name.
const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// The opcode of each instruction, with its modifiers.
pub fn opcodes(ptx: &str) -> impl Iterator<Item = &str> {
    let body = ptx.split_once("\n{").map_or("", |(_, body)| body);
    // A statement ends at a semicolon. Before it may come labels, braces and `.loc` lines, which have none.
    body.split(';').filter_map(|statement| {
        let lines = statement.lines().filter(|line| {
            !line.trim_start().starts_with(".loc\t") && !line.trim_start().starts_with(".loc ")
        });
        let mut words = lines.flat_map(|line| line.split([' ', '\t', '{', '}']));
        let first = words.find(|word| !word.is_empty() && !word.starts_with('@') && !word.ends_with(':'))?;
        Some(first).filter(|word| !word.starts_with('.'))
    })
}

/// Writes the PTX with each change of source line as a comment, in place of its `.loc`.
pub fn write_with_source(ptx: &str, out: &mut impl Write) -> io::Result<()> {
    let files: HashMap<&str, (String, Vec<&str>)> = ptx.lines().filter_map(file_directive).collect();
    let (mut shown, mut latest) = (None, None);
    for line in ptx.lines() {
        let mut words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
        if words.next() == Some(".loc") {
            let (file, number) = (words.next(), words.next().and_then(|number| number.parse::<usize>().ok()));
            // Line 0 marks code that belongs to no one line.
            latest = file.zip(number).filter(|&(_, number)| number > 0).or(latest);
            continue;
        }
        if let Some((file, number)) = latest.filter(|_| latest != shown) {
            if let Some((name, lines)) = files.get(file) {
                let text = lines.get(number - 1).map_or("", |text| text.trim());
                // PTX is ASCII, comments included.
                let text = text.replace(|character: char| !character.is_ascii(), "?");
                writeln!(out, "{}", format!("// {name}:{number}  {text}").trim_end())?;
            }
            shown = latest;
        }
        writeln!(out, "{line}")?;
    }
    Ok(())
}

/// The number, name and lines of a `.file`. Those of Rust's own library have no lines.
fn file_directive(line: &str) -> Option<(&str, (String, Vec<&'static str>))> {
    let (number, quoted) = line.trim_start().strip_prefix(".file")?.split_once('"')?;
    let name = quoted.rsplit('"').nth(1)?;
    let lines =
        SOURCES.iter().find(|(known, _)| name.ends_with(known)).map(|(_, text)| text.lines().collect());
    Some((number.trim(), (name.to_owned(), lines.unwrap_or_default())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = ".entry k(\n.param .b8 p[8]\n)\n.maxntid 384, 1, 1\n{\n.reg .b32 %r<2>;\n\t.loc\t1 1 5\n\
        $L__BB0_1:\n\t@!%p1 bra $L__BB0_1;\n\t.loc\t1 0 0\n{ .reg .pred p; WAIT: mbarrier.try_wait.b64 p,\n[%r1]; }\n\
        \tret;\n}\n\t.file\t1 \"gpu/src/lib.rs\"\n";

    #[test]
    fn only_instructions_are_counted() {
        assert_eq!(Vec::from_iter(opcodes(PTX)), ["bra", "mbarrier.try_wait.b64", "ret"]);
    }

    #[test]
    fn a_source_line_is_shown_once_for_its_instructions() {
        let mut text = Vec::new();
        write_with_source(PTX, &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert_eq!(text.matches("// gpu/src/lib.rs:1  //! ").count(), 1, "{text}");
        assert!(!text.contains(".loc"));
    }
}
