//! Cuts one kernel out of the compiler's output, and adds what Rust cannot express.

use ferrofuse_gpu::abi::variants::Variant;

use crate::Result;

const ENTRY: &str = ".visible .entry ";

/// A module with `variant` as its only entry point. The driver compiles a whole module on load, so each
/// kernel gets its own.
pub fn extract(assembly: &str, variant: &Variant) -> Result<String> {
    let name = variant.name;
    let missing = || format!("the compiler's output has no complete entry point {name}");
    let header = &assembly[..assembly.find(".visible ").ok_or_else(missing)?];
    let from_entry = &assembly[assembly.find(&format!("{ENTRY}{name}(")).ok_or_else(missing)?..];
    let (signature, rest) = from_entry.split_once("\n{\n").ok_or_else(missing)?;
    let (body, _) = rest.split_once("\n}\n").ok_or_else(missing)?;
    let (_, trailer) = assembly.rsplit_once("\n}\n").ok_or_else(missing)?;
    let header = used_by(body, &tidy(header));

    // Tensor maps need 64-byte alignment, which rustc cannot give a kernel parameter.
    let signature = signature.replace(".param .align 8 ", ".param .align 64 ");
    // Without launch bounds, ptxas ignores `setmaxnreg`.
    let bounds =
        format!(".maxntid {}, 1, 1\n.minnctapersm {}", variant.bounds.threads, variant.bounds.blocks);
    Ok(format!("{header}{signature}\n{bounds}\n{{\n{}}}\n{}", tidy(body), tidy(trailer)))
}

/// Drops the strings and external functions that only other kernels use.
fn used_by(body: &str, header: &str) -> String {
    let is_unused = |declaration: &str| {
        let name = declaration.split(['[', '\n']).next().and_then(|start| start.rsplit(' ').next());
        (declaration.starts_with(".global ") || declaration.starts_with(".extern .func "))
            && name.is_some_and(|name| !body.contains(name))
    };
    let mut skipping = false;
    let kept = header.split_inclusive('\n').filter(|line| {
        let skipped = skipping || is_unused(line);
        skipping = skipped && !line.ends_with(";\n");
        !skipped
    });
    kept.collect()
}

/// Drops comments, blank lines, and the labels that only mark debugging scopes.
fn tidy(text: &str) -> String {
    text.lines()
        .map(|line| line.split_once("//").map_or(line, |(code, _)| code).trim_end())
        .filter(|line| !line.is_empty() && !line.trim_start().starts_with("/*"))
        .filter(|line| !line.starts_with("$L__tmp") && !line.starts_with("$L__func"))
        .flat_map(|line| [line, "\n"])
        .collect()
}
