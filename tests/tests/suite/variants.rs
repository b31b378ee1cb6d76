//! Every shipped kernel is reached, and checked against the reference.
//!
//! Nothing here knows the kernels or the planners. The plan query is put to many random cases, and for each
//! kernel that turns up, the best of its cases are run. A GEMM kernel gets cases with every kind of epilogue.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, ensure};
use ferrofuse::{Arch, Kernel};
use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::dual_gemm::{Epilogue, ExpertsCase, Format, GemmCase};
use ferrofuse_tests::layer::{AdvanceCase, EmbeddingCase, NormCase, RopeCase, SampleCase};
use ferrofuse_tests::merge::MergeCase;
use ferrofuse_tests::quantize::QuantizeCase;
use ferrofuse_tests::quantize_fp8::QuantizeFp8Case;
use ferrofuse_tests::{
    Case, HALF_TYPES, Outcome, Random, SIMULATED_PATHS, Suite, Target, check_all, name, register, skip,
};
use itertools::iproduct;

const UNNORMALISED: [Epilogue; 4] = [Epilogue::Silu, Epilogue::Gated, Epilogue::Linear, Epilogue::LinearF32];
const DRAWS: u64 = 4000;
/// The kernels are shared among this many tests, which run in parallel.
const SHARDS: usize = 8;

pub fn register(suite: &mut Suite) {
    register!(suite.once: all_are_reached_on_the_simulator, gemm_kernels_meet_every_epilogue);
    register!(suite.gpu_only: all_are_reached_on_this_gpu);
    for shard in 0..SHARDS {
        suite.each_path(&format!("{}::{shard}", name!(check)), move |target| {
            let found = search(target)?;
            check_all(found.values().skip(shard).step_by(SHARDS).flatten(), |case| (case.check)(target))
        });
    }
}

/// Whether a case may miss the kernel, its work beyond what is affordable, and its work. Lower is better.
type Rank = (bool, usize, Reverse<usize>);

struct Candidate {
    rank: Rank,
    check: Box<dyn Fn(&Target) -> Outcome + Send + Sync>,
}

/// The best cases for each kernel, by its name and architecture, and for a GEMM by the epilogue.
type Found = BTreeMap<(String, Option<Epilogue>), Vec<Candidate>>;

fn is_reached(found: &Found, kernel: &str) -> bool {
    found.keys().any(|(label, _)| label == kernel)
}

fn label(kernel: &Kernel) -> String {
    format!("{} ({:?})", kernel.name(), kernel.arch())
}

/// Searches once for each path.
fn search(target: &Target) -> Result<Arc<Found>> {
    type Search = Arc<OnceLock<Result<Arc<Found>, String>>>;
    static SEARCHES: Mutex<BTreeMap<String, Search>> = Mutex::new(BTreeMap::new());
    let path = format!("{:?}", (target.card, target.arch));
    let search = SEARCHES.lock().unwrap_or_else(PoisonError::into_inner).entry(path).or_default().clone();
    let found = search.get_or_init(|| draw_all(target).map(Arc::new).map_err(|error| format!("{error:#}")));
    found.clone().map_err(anyhow::Error::msg)
}

fn draw_all(target: &Target) -> Result<Found> {
    let mut found = Found::new();
    // On a large GPU some tiles suit few shapes.
    for seed in 0..target.scaled(8 * DRAWS, DRAWS) {
        let most = target.scaled(4_000_000_000, 16_000_000) << (seed % 3 * 2);
        let gemm = GemmCase::draw(seed, most);
        for epilogue in UNNORMALISED {
            offer_gemm(&mut found, target, epilogue, gemm.clone().with_epilogue(epilogue))?;
        }
        // Each of the other formats gets a share of the draws, and of the shapes for decoding.
        let format = Format::ALL[seed as usize / 3 % Format::ALL.len()];
        for (case, epilogue) in iproduct!([gemm, decoding(target, seed)], UNNORMALISED) {
            offer_gemm(&mut found, target, epilogue, case.with_epilogue(epilogue).in_format(format))?;
        }
        // Only a kernel for decoding can meet a norm. The others get an A that is already normalised.
        if seed % 4 == 0 {
            for epilogue in Epilogue::ALL {
                offer_gemm(&mut found, target, epilogue, decoding(target, seed).with_epilogue(epilogue))?;
            }
        }
        // Lengths on the device may send every sequence to another kernel, and a window may leave little to
        // do.
        let attention = AttentionCase::draw(seed, most / 2);
        let is_sure = !attention.ragged && attention.keys == Keys::Dense && attention.window.0.is_none();
        offer(&mut found, target, attention.work(), is_sure, attention)?;
    }
    for seed in 0..DRAWS / 20 {
        let (merge, quantize) = (MergeCase::draw(seed), QuantizeCase::draw(seed, 8192));
        offer(&mut found, target, merge.shape.iter().product(), true, merge)?;
        offer(&mut found, target, quantize.shape.iter().product(), true, quantize)?;
    }
    // Swapped operands pay only for rows just above a tile's, and a long K.
    for (dtype, epilogue) in iproduct!(HALF_TYPES, [Epilogue::Silu, Epilogue::Gated]) {
        let case = GemmCase::new((dtype, dtype, dtype), [265, target.scaled(7160, 200), 1032]);
        offer_gemm(&mut found, target, epilogue, case.with_epilogue(epilogue))?;
    }
    // With heads of 64, the tile of 128 rows suits only lengths that waste much of the tile of 192.
    for (dtype, length, heads) in iproduct!(HALF_TYPES, [120, 128, 250, 256, 500], [1, 2, 3, 4, 6, 8, 12, 16])
    {
        let heads = target.scaled(16 * heads, heads);
        let case = AttentionCase {
            dtype,
            d: 64,
            heads: (heads, heads),
            ..AttentionCase::new(&[(length, 2 * length)])
        };
        offer(&mut found, target, case.work(), true, case)?;
    }
    // The small kernels of a layer have one form each, which any case reaches.
    offer(&mut found, target, 0, true, NormCase::draw(0))?;
    offer(&mut found, target, 0, true, QuantizeFp8Case::draw(0, 8192))?;
    offer(&mut found, target, 0, true, RopeCase::draw(0))?;
    offer(&mut found, target, 0, true, EmbeddingCase::draw(0))?;
    offer(&mut found, target, 0, true, AdvanceCase::draw(0))?;
    offer(&mut found, target, 0, true, SampleCase::draw(0))?;
    offer(&mut found, target, 0, true, ExpertsCase::new(HALF_TYPES[0], [40, 3, 8, 8], 2))?;
    Ok(found)
}

/// A few rows of aligned 16-bit operands. The tile follows from N, so N is drawn evenly on a logarithmic scale.
fn decoding(target: &Target, seed: u64) -> GemmCase {
    let mut random = Random::new(seed);
    let (dtype, m) = (random.pick(&HALF_TYPES), random.range(1..=32));
    let n = 8.0 * target.scaled(2048f32, 64.0).powf(random.unit());
    let k = 64 * random.size(target.scaled(64, 8));
    GemmCase { seed, ..GemmCase::new((dtype, dtype, dtype), [m, n as usize, k]) }
}

/// Keeps `case` for each kernel in its plan, if it is among the best so far: one that is sure to use the
/// kernel, and is as large as the target can afford.
fn offer<C: Case>(found: &mut Found, target: &Target, work: usize, is_sure: bool, case: C) -> Outcome {
    let (affordable, kept) = target.scaled((1_000_000_000, 3), (20_000_000, 2));
    keep(found, target, None, (!is_sure, work.saturating_sub(affordable), Reverse(work)), kept, case)
}

/// As [`offer`], but with one case, since each kernel gets one for every epilogue.
fn offer_gemm(found: &mut Found, target: &Target, epilogue: Epilogue, case: GemmCase) -> Outcome {
    let (work, affordable) = (case.work(), target.scaled(1_000_000_000, 4_000_000));
    keep(found, target, Some(epilogue), (false, work.saturating_sub(affordable), Reverse(work)), 1, case)
}

fn keep<C: Case>(
    found: &mut Found,
    target: &Target,
    epilogue: Option<Epilogue>,
    rank: Rank,
    kept: usize,
    case: C,
) -> Outcome {
    for kernel in
        case.plan(&target.device).map_err(|error| error.context(format!("planning {case:?}")))?.kernels()
    {
        let (best, case) = (found.entry((label(kernel), epilogue)).or_default(), case.clone());
        best.push(Candidate { rank, check: Box::new(move |target| case.check(target).map(drop)) });
        best.sort_by_key(|candidate| candidate.rank);
        best.truncate(kept);
    }
    Ok(())
}

fn all_are_reached_on_the_simulator() -> Outcome {
    // `blackwell::every_kernel_meets_every_epilogue` requires the same of the kernels that are opt-in.
    let by_default = ferrofuse::kernels().filter(|kernel| matches!(kernel.arch(), Arch::Sm80 | Arch::Sm90a));
    let mut missing: Vec<String> = by_default.map(label).collect();
    ensure!(!missing.is_empty(), "the library has no kernels");
    for (_, gpu, arch) in SIMULATED_PATHS {
        let found = search(&Target::simulated(gpu, arch)?)?;
        missing.retain(|kernel| !is_reached(&found, kernel));
    }
    ensure!(missing.is_empty(), "no case reaches {missing:?}");
    Ok(())
}

/// Each kernel that some plain dual GEMM chooses is also checked with each of the other epilogues. The
/// ping-pong kernels, whose names hold `turns`, those of 320 rows and the swapped ones have no linear epilogue.
fn gemm_kernels_meet_every_epilogue() -> Outcome {
    let mut met = BTreeSet::new();
    for (_, gpu, arch) in SIMULATED_PATHS {
        met.extend(search(&Target::simulated(gpu, arch)?)?.keys().cloned());
    }
    let kernels = met.iter().filter(|(_, epilogue)| *epilogue == Some(Epilogue::Silu));
    let wanted = iproduct!(kernels, [Epilogue::Gated, Epilogue::Linear, Epilogue::LinearF32]).filter(
        |((kernel, _), epilogue)| {
            *epilogue == Epilogue::Gated
                || !(kernel.contains("turns") || kernel.contains("_320x") || kernel.contains("swapped"))
        },
    );
    let missing: Vec<_> = wanted
        .map(|((kernel, _), epilogue)| (kernel.clone(), Some(epilogue)))
        .filter(|it| !met.contains(it))
        .collect();
    ensure!(!met.is_empty() && missing.is_empty(), "no case reaches {missing:?}");
    Ok(())
}

/// A GPU may have no use for a kernel that is meant for less shared memory, or for more. That is worth
/// knowing, but is no failure.
fn all_are_reached_on_this_gpu(target: &Target) -> Outcome {
    let (found, arch): (_, Arch) = (search(target)?, target.arch);
    let kernels = ferrofuse::kernels().filter(|kernel| kernel.arch() == arch);
    let missing: Vec<String> = kernels.map(label).filter(|kernel| !is_reached(&found, kernel)).collect();
    if missing.is_empty() { Ok(()) } else { Err(skip(format!("no case on this GPU reaches {missing:?}"))) }
}
