//! Cuts one kernel out of the compiler's output, and adds what Rust cannot express.

use ferrofuse_gpu::abi::Arch;
use ferrofuse_gpu::abi::table::{Family, Variant};

use crate::Result;

const ENTRY: &str = ".visible .entry ";

/// One kernel for one architecture. The driver compiles a whole PTX module on load, so each kernel gets its own.
#[derive(Clone, Copy)]
pub struct Module {
    pub variant: &'static Variant,
    pub arch: Arch,
}

impl Module {
    /// A family's modules for one architecture.
    pub fn all(family: &Family, arch: Arch) -> impl Iterator<Item = Self> {
        family
            .variants()
            .filter(move |variant| variant.archs.contains(arch))
            .map(move |variant| Self { variant, arch })
    }

    pub fn file_name(self) -> String {
        format!("{}.{}.ptx", self.variant.name, self.arch.target())
    }
}

/// PTX in the form in which the library embeds it.
pub fn deflate(ptx: &[u8]) -> Vec<u8> {
    miniz_oxide::deflate::compress_to_vec(ptx, 2)
}

/// The PTX of `module`, from the compiler's output for several kernels.
pub fn extract(assembly: &str, module: Module) -> Result<String> {
    let (name, bounds) = (module.variant.name, module.variant.resources.bounds);
    let missing = || format!("the compiler's output has no complete entry point {name}");
    let header = &assembly[..assembly.find(".visible ").ok_or_else(missing)?];
    let from_entry = &assembly[assembly.find(&format!("{ENTRY}{name}(")).ok_or_else(missing)?..];
    let (signature, rest) = from_entry.split_once("\n{\n").ok_or_else(missing)?;
    let (body, _) = rest.split_once("\n}\n").ok_or_else(missing)?;
    let (_, trailer) = assembly.rsplit_once("\n}\n").ok_or_else(missing)?;
    let body = tidy(body);
    if is_empty(&body) {
        return Err(format!("the kernel {name} does nothing on {}", module.arch.target()).into());
    }
    let header = used_by(&body, &tidy(header));

    // Tensor maps need 64-byte alignment, which rustc cannot give a kernel parameter.
    let signature = signature.replace(".param .align 8 ", ".param .align 64 ");
    // Without launch bounds, ptxas ignores `setmaxnreg`.
    let bounds = format!(".maxntid {}, 1, 1\n.minnctapersm {}", bounds.threads, bounds.blocks);
    Ok(format!("{header}{signature}\n{bounds}\n{{\n{body}}}\n{}", tidy(trailer)))
}

/// Whether a kernel only returns or traps. That happens when all of its code is for another architecture, or when
/// one of its assertions can never hold.
fn is_empty(body: &str) -> bool {
    let mut instructions = body.lines().map(str::trim).filter(|line| !line.starts_with(['.', '$']));
    instructions.all(|instruction| ["ret;", "trap;", "exit;"].contains(&instruction))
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
