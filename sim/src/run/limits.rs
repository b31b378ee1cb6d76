//! The launches that the CUDA driver refuses.

use crate::syntax::Header;
use crate::{Error, Launch, Options};

/// The most blocks in a cluster.
pub const MAX_CLUSTER: usize = 8;

/// Whether a chip runs PTX for `target`: any as new as it, or only that very chip if its name ends in `a`.
fn runs(target: &str, (major, minor): (u32, u32)) -> bool {
    let (chip, number) = (major.saturating_mul(10).saturating_add(minor), target.trim_start_matches("sm_"));
    match number.strip_suffix('a') {
        Some(exact) => exact.parse() == Ok(chip),
        None => number.parse().is_ok_and(|oldest: u32| oldest <= chip),
    }
}

pub fn check(header: &Header, launch: &Launch<'_>, options: &Options) -> Result<(), Error> {
    let Launch { grid, block, cluster, shared_bytes, parameters, .. } = *launch;
    let within = |sides: [u32; 3], limits: [u32; 3]| {
        sides.iter().zip(limits).all(|(s, limit)| (1..=limit).contains(s))
    };
    let max_threads = header.max_threads.unwrap_or(1024).min(1024);
    let shared = u64::from(shared_bytes) + u64::from(header.static_shared_bytes);
    let (capability, limit) = (options.compute_capability, options.shared_memory_limit);
    let max_cluster =
        if capability.0 >= 9 { options.largest_cluster.clamp(1, MAX_CLUSTER as u32) } else { 1 };

    let reason = if !runs(&header.target, capability) {
        format!("compute capability {}.{} does not run {}", capability.0, capability.1, header.target)
    } else if !within(grid, [i32::MAX as u32, 65_535, 65_535]) {
        format!("the grid {grid:?} is empty, or beyond 2^31 - 1 by 65,535 by 65,535")
    } else if !within(block, [1024, 1024, 64]) || block.iter().product::<u32>() > max_threads {
        format!("the block {block:?} is empty, or beyond the limit of {max_threads} threads")
    } else if header.required_block.is_some_and(|required| required != block) {
        format!("the block {block:?} is not the one that the kernel requires")
    } else if !(1..=max_cluster).contains(&cluster) || !grid[0].is_multiple_of(cluster) {
        format!("a cluster of {cluster} is not 1 to {max_cluster} blocks that divide the grid {grid:?}")
    } else if header.required_cluster.is_some_and(|required| required != [cluster, 1, 1]) {
        format!("a cluster of {cluster} is not the one that the kernel requires")
    } else if shared > limit.into() {
        format!("{shared} bytes of shared memory are beyond the limit of {limit}")
    } else if parameters.len() != header.parameter_bytes as usize {
        format!("it takes {} bytes of parameters, and was given {}", header.parameter_bytes, parameters.len())
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("cannot launch {}: {reason}", header.name)))
}
