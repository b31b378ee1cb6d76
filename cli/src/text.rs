//! What several commands print: messages, tables, and the names nearest to a wrong one.

use std::io::{self, Write};

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that fails: a message that cannot be
/// written must not cost the result.
macro_rules! say {
    ($($message:tt)+) => {{
        let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($message)+)));
    }};
}
pub(crate) use say;

/// Prints rows in aligned columns.
pub fn print_table(rows: &[Vec<String>]) -> io::Result<()> {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(String::len).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    rows.iter().try_for_each(|row| print_row(row, &widths))
}

/// Prints one row of a table whose widths are known.
pub fn print_row(cells: &[impl AsRef<str>], widths: &[usize]) -> io::Result<()> {
    let width = |column: usize| widths.get(column).copied().unwrap_or(0);
    let padded: Vec<String> = cells
        .iter()
        .enumerate()
        .map(|(column, cell)| format!("{:1$}", cell.as_ref(), width(column)))
        .collect();
    writeln!(io::stdout(), "{}", padded.join("  ").trim_end())
}

/// The few `names` most like `wanted`, one to a line. Those that contain it come first.
pub fn nearest<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 6;
    // An edit distance costs the product of the two lengths, and a file may hold a name of any length.
    const COMPARED: usize = 200;
    let start = |name: &str| -> String { name.chars().take(COMPARED).collect() };
    let mut names: Vec<&str> = names.into_iter().collect();
    names.sort_by_cached_key(|&name| {
        (!name.contains(wanted), strsim::damerau_levenshtein(&start(wanted), &start(name)), name)
    });
    names.dedup();
    let mut list: String = names.iter().take(SHOWN).map(|name| format!("\n  {name}")).collect();
    if names.len() > SHOWN {
        list += &format!("\n  ({} more)", names.len() - SHOWN);
    }
    list
}
