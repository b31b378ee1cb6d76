//! The simulator against PTX that another compiler made, and that is known to work on the real GPUs.
//!
//! `scripts/test-triton` has Triton compile matrix products, and runs this on them. Nothing here edits the PTX.

mod operand;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use ferrofuse_sim::{Chip, Completion, Error, Launch, Module, Options, Swizzle, TensorMap};
use operand::Operand;

/// Instructions that the products must use between them, because the library's kernels rely on what they show.
const WITNESSED: [&str; 10] = [
    "tcgen05.alloc.cta_group::1",
    "tcgen05.cp.cta_group::1.warpx4.32x128b",
    "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16",
    "tcgen05.mma.cta_group::2",
    "tcgen05.commit.cta_group::1",
    "tcgen05.ld.sync.aligned.16x256b",
    "tcgen05.ld.sync.aligned.16x32bx2",
    "tcgen05.st.sync.aligned.32x32b",
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X",
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::2X",
];

/// What the script says of one kernel.
struct Facts(HashMap<String, String>);

impl Facts {
    fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        Self(
            text.lines().filter_map(|line| line.split_once(' ')).map(|(k, v)| (k.into(), v.into())).collect(),
        )
    }

    fn number(&self, key: &str) -> u32 {
        self.0[key].parse().unwrap()
    }
}

/// A kernel's parameters, each at its own alignment.
#[derive(Default)]
struct Parameters(Vec<u8>);

impl Parameters {
    fn push(&mut self, bytes: &[u8]) {
        self.0.resize(self.0.len().next_multiple_of(bytes.len().min(64)), 0);
        self.0.extend(bytes);
    }

    /// Tensor map `index`, of contiguous bytes with these sizes, innermost first. Its sizes and strides follow it.
    fn push_map(&mut self, facts: &Facts, index: usize, address: u64, sizes: &[u64]) -> Result<(), Error> {
        let swizzles = [Swizzle::None, Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128];
        let swizzle = swizzles[facts.number(&format!("swizzle_{index}")) as usize];
        let box_sizes =
            Vec::from_iter(facts.0[&format!("box_{index}")].split(' ').map(|side| side.parse().unwrap()));
        let strides = Vec::from_iter((0..sizes.len()).map(|rank| sizes[..rank].iter().product::<u64>()));
        self.push(&TensorMap::tiled(address, 1, sizes, &strides[1..], &box_sizes, swizzle).encode()?);
        sizes.iter().rev().for_each(|&size| self.push(&(size as u32).to_le_bytes()));
        strides.iter().rev().for_each(|stride| self.push(&stride.to_le_bytes()));
        Ok(())
    }
}

/// Runs a kernel on A and B, and returns C.
fn multiply(
    module: &Module,
    facts: &Facts,
    operands: &[Operand; 2],
    completion: Completion,
) -> Result<Vec<f32>, Error> {
    let [capability, m, n, k, tile_m, tile_n, ctas] =
        ["capability", "m", "n", "k", "tile_m", "tile_n", "ctas"].map(|key| facts.number(key));
    let mut options = Options::default();
    (options.compute_capability, options.completion) = ((capability / 10, capability % 10), completion);
    if capability == 120 {
        options.shared_memory_limit = 99 * 1024;
    }
    let chip = Chip::new(options);
    let upload = |bytes: &[u8]| {
        let address = chip.allocate(bytes.len().max(1) as u64)?;
        chip.write(address, bytes).map(|()| address)
    };

    let mut parameters = Parameters::default();
    for (index, (operand, rows)) in operands.iter().zip([m, n]).enumerate() {
        let (values, rows, k) = (upload(&operand.bytes)?, u64::from(rows), u64::from(k));
        if facts.0.contains_key("box_0") {
            let scales = upload(&operand.blocked_scales(k as usize / 16))?;
            parameters.push_map(facts, 2 * index, values, &[k / 2, rows])?;
            parameters.push_map(facts, 2 * index + 1, scales, &[256, 2, k / 64, rows / 128, 1])?;
        } else {
            parameters.push(&values.to_le_bytes());
            parameters.push(&upload(&operand.scales)?.to_le_bytes());
        }
    }
    // Two pointers to scratch memory, which these kernels do not use, follow C.
    let c = chip.allocate(4 * u64::from(m * n))?;
    [c, 0, 0].iter().for_each(|pointer| parameters.push(&pointer.to_le_bytes()));

    let mut launch =
        Launch::new([m / tile_m * ctas, n / tile_n, 1], [facts.number("threads"), 1, 1], &parameters.0);
    (launch.shared_bytes, launch.cluster) = (facts.number("shared"), ctas);
    chip.launch(module, &launch)?;
    let mut words = vec![[0; 4]; (m * n) as usize];
    chip.read(c, words.as_flattened_mut())?;
    Ok(words.into_iter().map(f32::from_le_bytes).collect())
}

/// Requires the exact product, and no report, under the latest schedule and under three random ones.
fn check(ptx: &str, facts: &Facts) -> Result<(), String> {
    let module = Module::parse(ptx).map_err(|error| error.to_string())?;
    let [m, n, k] = ["m", "n", "k"].map(|key| facts.number(key) as usize);
    let operands = [(m, 1), (n, 2)].map(|(rows, seed)| Operand::draw(&facts.0["format"], rows * k, seed));
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let [a, b] = operands.each_ref().map(|operand| operand.values.chunks(k));
    let expected = Vec::from_iter(a.flat_map(|a| b.clone().map(move |b| dot(a, b))));
    for completion in [Completion::Latest].into_iter().chain((1..=3).map(Completion::Random)) {
        let c = multiply(&module, facts, &operands, completion)
            .map_err(|error| format!("{completion:?}: {error}"))?;
        if let Some(at) = (0..m * n).find(|&at| f64::from(c[at]) != expected[at]) {
            return Err(format!(
                "{completion:?}: C[{}, {}] is {}, not {}",
                at / n,
                at % n,
                c[at],
                expected[at]
            ));
        }
    }
    Ok(())
}

#[test]
#[ignore = "it needs Triton's PTX; run scripts/test-triton"]
fn tritons_products_are_exact() {
    let folder =
        std::env::var_os("FERROFUSE_TRITON_PTX").expect("FERROFUSE_TRITON_PTX names the folder of PTX");
    let mut paths: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "ptx"));
    paths.sort();
    let (mut unseen, mut failures) = (WITNESSED.to_vec(), 0);
    for path in &paths {
        let ptx = fs::read_to_string(path).unwrap();
        unseen.retain(|instruction| !ptx.contains(instruction));
        let outcome = check(&ptx, &Facts::read(&path.with_extension("facts")));
        failures += usize::from(outcome.is_err());
        println!("{}: {}", path.file_stem().unwrap().display(), outcome.err().unwrap_or("exact".into()));
    }
    assert_eq!(failures, 0, "of {} kernels", paths.len());
    assert!(unseen.is_empty(), "no kernel uses {unseen:?}");
}
