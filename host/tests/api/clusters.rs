//! Plans keep within the cluster sizes that the device allows. The simulator refuses a launch beyond them.

use ferrofuse::{
    Arch, Attention, Buffer, Device, DualGemm, Nvfp4Buffer, Plan, SimulatorOptions, bf16, testing,
};

use crate::{GPU, Result, on_each_device};

fn hopper(sm_count: usize, largest_cluster: usize) -> Device {
    Device::simulator(SimulatorOptions::new().sm_count(sm_count).largest_cluster(largest_cluster))
}

/// Runs attention on values that are all 1, and gives its plan.
fn attend(device: &Device, [queries, keys, heads]: [usize; 3], splits: usize) -> ferrofuse::Result<Plan> {
    let stream = &device.stream()?;
    let q = Buffer::<bf16>::zeros(stream, &[1, queries, heads, 128])?;
    let kv = Buffer::from_slice(stream, &vec![bf16::ONE; keys * 128], &[1, keys, 1, 128])?;
    let mut out = Buffer::zeros(stream, q.shape())?;
    let mut call = Attention::new(&q, &kv, &kv, &mut out).splits(splits);
    let plan = call.plan(device)?;
    call.run(stream)?;
    assert!(out.to_vec(stream)?.iter().all(|&x| x == bf16::ONE));
    Ok(plan)
}

#[test]
fn the_clusters_that_fit_are_within_what_the_sms_hold() -> Result {
    on_each_device(|device| {
        for resident in 1..=4 {
            let counts =
                Vec::from_iter((2..=8).map(|size| testing::clusters_at_once(device, size, resident)));
            println!("{}, {resident} CTAs on an SM: {counts:?} clusters of 2 to 8", device.name());
            let ctas = device.sm_count() as u32 * resident;
            assert!((2..).zip(&counts).all(|(size, count)| size * count <= ctas));
            assert_eq!(counts[0] > 0, device.arch() == Arch::Sm90a);
        }
        Ok(())
    })
}

#[test]
fn splits_that_no_cluster_holds_are_combined_by_another_launch() -> Result {
    for (largest_cluster, launches) in [(8, 1), (4, 1), (3, 2), (1, 2)] {
        assert_eq!(attend(&hopper(16, largest_cluster), [1, 512, 1], 4)?.kernels().count(), launches);
    }
    // Every Hopper GPU runs a cluster of two, so this fails if the driver's answer is misread.
    for gpu in GPU.iter().filter(|gpu| gpu.arch() == Arch::Sm90a) {
        assert_eq!(attend(gpu, [1, 512, 1], 2)?.kernels().count(), 1);
    }
    Ok(())
}

#[test]
fn prefill_runs_without_multicast() -> Result {
    attend(&hopper(2, 1), [256, 256, 4], 1).map(drop)
}

#[test]
fn an_nvfp4_gemm_splits_within_the_largest_cluster() -> Result {
    for largest_cluster in [1, 2, 8] {
        let stream = &hopper(40, largest_cluster).stream()?;
        let (n, k) = (16, 4096);
        let weights = Nvfp4Buffer::quantize(
            stream,
            &Buffer::from_slice(stream, &vec![1.0f32 / 128.0; n * k], &[n, k])?,
        )?;
        let a = Buffer::from_slice(stream, &vec![bf16::ONE; k], &[1, k])?;
        let mut c = Buffer::<bf16>::zeros(stream, &[1, n])?;
        DualGemm::new(&a, &weights, &weights, &mut c).run(stream)?;
        assert_eq!(c.to_vec(stream)?, vec![bf16::from_f32(1024.0); n]); // silu(32) * 32
    }
    Ok(())
}
