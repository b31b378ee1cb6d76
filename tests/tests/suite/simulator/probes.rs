//! Small kernels for each family of instructions give the same results on the GPU and on the simulator.
//!
//! A probe's records say which of its source lines made them and how closely they must agree, so a failure
//! lists each line that differs, with the inputs and both results.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use ferrofuse::testing::{self, L2Promotion, LaunchConfig, Swizzle, TensorMapSpec};
use ferrofuse::{Arch, Buffer, Device, SimulatorOptions};
use ferrofuse_gpu::abi::probes::{BITS, BLOCKS, BYTES, ProbeParams, RECORDS, Record, THREADS};
use ferrofuse_gpu::abi::{Dtype, TensorMap};
use ferrofuse_sim::{Chip, Launch, Module, Options};
use ferrofuse_tests::{Outcome, Random, Suite, Target, name, register};
use half::{bf16, f16};
use itertools::iproduct;

const WORDS: usize = BYTES as usize / 4;
const GRID_THREADS: usize = (BLOCKS * THREADS) as usize;

type Launches = fn() -> Vec<Probe>;

pub fn register(suite: &mut Suite) {
    register!(suite.once: printing_is_simulated);
    let families: [(&str, Launches); 8] = [
        ("probe_integer", || on_bits(8)),
        ("probe_float", || on_bits(32)),
        ("probe_exchange", || on_bits(2)),
        ("probe_memory", || on_bits(2)),
        ("probe_tensor_copies", tensor_copies),
        ("probe_warp_product", mmas),
        ("probe_warpgroup_product", warpgroup_mmas),
        ("probe_print", || on_bits(1)),
    ];
    for (kernel, probes) in families {
        suite.gpu_only(&format!("{}::{kernel}", name!(gpu_agrees)), move |Target { device, .. }| {
            compare(kernel, &probes(), device)
        });
        suite.once(&format!("{}::{kernel}", name!(schedules_agree)), move || {
            compare(kernel, &probes(), &Device::simulator(SimulatorOptions::new().seed(1)))
        });
    }
}

/// One launch of a probe.
#[derive(Clone)]
struct Probe {
    label: String,
    input: Vec<u32>,
    params: ProbeParams,
    /// For tensor copies: the elements of a box's rows, their number, and the swizzle.
    tile: Option<(u32, u32, Swizzle)>,
}

impl Probe {
    fn new(label: String, input: Vec<u32>) -> Self {
        Self { label, input, params: ProbeParams::zeroed(), tile: None }
    }

    /// The records, and the scratch buffer.
    fn run(&self, name: &str, device: &Device) -> Result<(Vec<Record>, Vec<u32>)> {
        // A probe of Hopper's own instructions has no other form.
        let kernel = [device.arch(), Arch::Sm90a].into_iter().find_map(|arch| testing::kernel(name, arch));
        let (kernel, stream) = (kernel.context("it is not in this build")?, device.stream()?);
        let input = Buffer::from_slice(&stream, &self.input, &[WORDS])?;
        let scratch = Buffer::<u32>::zeros(&stream, &[WORDS])?;
        let records = Buffer::<u32>::zeros(&stream, &[RECORDS as usize, GRID_THREADS, 4])?;
        let (mut params, mut config) = (self.params, LaunchConfig::new(BLOCKS, THREADS, BYTES));
        [params.input, params.scratch, params.records] =
            [&input, &scratch, &records].map(|b| b.view().address());
        if let Some((width, rows, swizzle)) = self.tile {
            // Rows of 76 elements end within a 16-byte chunk.
            let (sizes, strides, sides) = ([76, 40, 2, 2], [160, 6400, 12800], [width, rows, 1, 1]);
            for (map, (address, rank)) in
                params.maps.iter_mut().zip([(params.input, 3), (params.input, 4), (params.scratch, 3)])
            {
                let (sizes, byte_strides, box_sizes) = (&sizes[..rank], &strides[..rank - 1], &sides[..rank]);
                let l2_promotion = L2Promotion::B128;
                let spec = TensorMapSpec {
                    address,
                    element_bytes: 2,
                    sizes,
                    byte_strides,
                    box_sizes,
                    swizzle,
                    l2_promotion,
                };
                *map = TensorMap(testing::tensor_map(device, &spec)?);
            }
            (params.box_bytes, config.cluster) = (2 * width * rows, BLOCKS);
        }
        // SAFETY: the buffers are as `abi::probes` asks, and reading them waits for the kernel.
        unsafe { testing::launch(&stream, kernel, &config, bytemuck::bytes_of(&params))? };
        Ok((bytemuck::cast_slice(&records.to_vec(&stream)?).to_vec(), scratch.to_vec(&stream)?))
    }
}

/// Words of every kind: any bits, moderate floats, small integers, and the edges of each format.
fn on_bits(count: u64) -> Vec<Probe> {
    const EDGES: [u32; 16] = [
        0,
        1,
        0x7fff,
        0x8000,
        0x007f_ffff,
        0x0080_0000,
        0x3380_0000,
        0x3f80_0000,
        0x3f80_8000,
        0x477f_f000,
        0x4f00_0000,
        0x7c00_7c00,
        0x7f7f_ffff,
        0x7f80_0000,
        0x7fc0_0000,
        0x7fff_ffff,
    ];
    let probe = |seed| {
        let mut random = Random::new(seed);
        let word = |_| match random.range(0..=3) {
            0 => random.seed() as u32,
            1 => ((random.unit() - 0.5) * random.pick(&[4.0, 300.0])).to_bits(),
            2 => (random.range(0..=80) as u32).wrapping_sub(16),
            _ => random.pick(&EDGES) | random.pick(&[0, 1 << 31]),
        };
        Probe::new(format!("seed {seed}"), (0..WORDS).map(word).collect())
    };
    (0..count).map(probe).collect()
}

/// Each swizzle, with boxes that lie inside the tensor, across its edges and wholly outside.
fn tensor_copies() -> Vec<Probe> {
    let swizzles = [(24, Swizzle::None), (16, Swizzle::B32), (32, Swizzle::B64), (64, Swizzle::B128)];
    let corners: [[[i32; 2]; 2]; 4] =
        [[[8, 3], [0, 0]], [[64, 36], [8, 5]], [[-8, -2], [64, 35]], [[80, 40], [80, 0]]];
    let probe = |((width, swizzle), rows, corners)| {
        // Each element holds its own index, plus one.
        let input = (0..WORDS as u32).map(|word| (2 * word + 1) | (2 * word + 2) << 16).collect();
        let mut probe = Probe::new(format!("{swizzle:?}, {rows} rows, corners {corners:?}"), input);
        (probe.params.corners, probe.tile) = (bytemuck::cast(corners), Some((width, rows, swizzle)));
        probe
    };
    iproduct!(swizzles, [8, 24], corners).map(probe).collect()
}

/// Both types, on small integers, whose sums are exact, and on fractions.
fn mmas() -> Vec<Probe> {
    let probe = |(dtype, exact)| {
        let mut random = Random::new(7);
        let mut element = || {
            let value = if exact { random.range(0..=16) as f32 - 8.0 } else { 2.0 * random.unit() - 1.0 };
            u32::from(if dtype == Dtype::F16 {
                f16::from_f32(value).to_bits()
            } else {
                bf16::from_f32(value).to_bits()
            })
        };
        let input = (0..WORDS).map(|_| element() | element() << 16).collect();
        let mut probe = Probe::new(format!("{dtype:?}, exact {exact}"), input);
        // The ISA promises f32 accumulation, in no given order or rounding: 32 terms, and no partial sum above 32.
        (probe.params.dtype, probe.params.tolerance) =
            (dtype as u32, if exact { 0.0 } else { 1024.0 * f32::EPSILON });
        probe
    };
    iproduct!([Dtype::F16, Dtype::Bf16], [true, false]).map(probe).collect()
}

/// Every swizzle of B, both ways round, with A in shared memory and in registers.
fn warpgroup_mmas() -> Vec<Probe> {
    // The swizzle's code, then the start, leading offset and stride in bytes.
    const ALONG_K: [[u64; 4]; 6] = [
        [0, 0, 128, 256],
        [3, 0, 16, 256],
        [2, 32, 16, 512],
        [1, 0, 16, 1024],
        [1, 96, 16, 1024],
        [1, 1056, 16, 2048],
    ];
    const ALONG_N: [[u64; 4]; 6] = [
        [0, 0, 128, 256],
        [3, 0, 1024, 256],
        [2, 0, 2048, 512],
        [1, 0, 8192, 1024],
        [1, 2048, 16384, 1024],
        [1, 0, 1024, 2048],
    ];
    let encode = |[swizzle, start, leading, stride]: [u64; 4]| {
        start >> 4 | leading << 12 | stride << 28 | swizzle << 62
    };
    let probe = |(mut probe, in_registers, transposed, index): (Probe, bool, bool, usize)| {
        let (mut a, b) = (ALONG_K[index], if transposed { ALONG_N } else { ALONG_K }[index]);
        a[1] += 14336;
        probe.label += &format!(", A {a:?} in registers {in_registers}, B {b:?} transposed {transposed}");
        probe.params.descriptors = [a, b].map(encode);
        (probe.params.a_in_registers, probe.params.b_transposed) = (in_registers.into(), transposed.into());
        probe
    };
    iproduct!(mmas(), [false, true], [false, true], 0..6).map(probe).collect()
}

fn agree(ours: &Record, theirs: &Record) -> bool {
    let (a, b) = (f32::from_bits(ours.value), f32::from_bits(theirs.value));
    let near = a.is_nan() && b.is_nan()
        || ours.value.abs_diff(theirs.value) <= ours.places
        || ours.absolute > 0.0 && (a - b).abs() <= ours.absolute;
    ours.line == theirs.line && if ours.places == BITS { ours.value == theirs.value } else { near }
}

/// Runs every probe on the simulator and on `other`, and describes all that differs.
fn compare(kernel: &str, probes: &[Probe], other: &Device) -> Outcome {
    const EXAMPLES: usize = 3;
    const DETAILED_PROBES: usize = 4;
    if other.compute_capability() != (9, 0) && testing::kernel(kernel, Arch::Sm80).is_none() {
        return Err(ferrofuse_tests::skip("needs Hopper"));
    }
    let simulator = Device::simulator(SimulatorOptions::new()).with_arch(other.arch())?;
    let (mut failures, mut failed) = (String::new(), 0);
    for probe in probes {
        let run = |device: &Device| {
            probe.run(kernel, device).with_context(|| format!("{}, on {}", probe.label, device.name()))
        };
        let ((ours, our_scratch), (theirs, their_scratch)) = (run(&simulator)?, run(other)?);
        ensure!(
            kernel == "probe_print" || ours.iter().any(|record| record.line > 0),
            "{kernel} recorded nothing"
        );

        let mut differences: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (index, (ours, theirs)) in ours.iter().zip(&theirs).enumerate().filter(|(_, (a, b))| !agree(a, b))
        {
            let (record, thread) = (index / GRID_THREADS, index % GRID_THREADS);
            let show =
                |record: &Record| format!("{:#010x} ({:e})", record.value, f32::from_bits(record.value));
            let (inputs, ours_shown, theirs) = (&probe.input[4 * thread..][..4], show(ours), show(theirs));
            let example =
                format!("thread {thread} record {record} inputs {inputs:08x?}: {ours_shown}, not {theirs}");
            differences.entry(format!("line {}", ours.line)).or_default().push(example);
        }
        for (word, (ours, theirs)) in
            our_scratch.iter().zip(&their_scratch).enumerate().filter(|(_, (a, b))| a != b)
        {
            let example = format!("byte {}: {ours:#010x}, not {theirs:#010x}", 4 * word);
            differences.entry("scratch".into()).or_default().push(example);
        }
        failed += usize::from(!differences.is_empty());
        for (place, examples) in differences {
            writeln!(failures, "{}: {place}: {} differ", probe.label, examples.len())?;
            for example in examples.iter().take(if failed <= DETAILED_PROBES { EXAMPLES } else { 0 }) {
                writeln!(failures, "    {example}")?;
            }
        }
    }
    let (count, name) = (probes.len(), other.name());
    ensure!(
        failed == 0,
        "in {failed} of {count} launches of {kernel}, the simulator gives what {name} does not:\n{failures}"
    );
    Ok(())
}

fn printing_is_simulated() -> Outcome {
    let module =
        Module::parse(testing::kernel("probe_print", Arch::Sm80).context("it is not in this build")?.ptx())?;
    let params = ProbeParams::zeroed();
    let launch = Launch::new([BLOCKS, 1, 1], [THREADS, 1, 1], bytemuck::bytes_of(&params));
    let printed = Chip::new(Options::default()).launch(&module, &launch)?.printed;
    ensure!(
        printed == "block 0:  0.25 -7 10000000000\nblock 1:  1.25 -7 10000000000\n",
        "it printed {printed:?}"
    );
    Ok(())
}
