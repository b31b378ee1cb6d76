//! The append to FP8 caches, and to the single cache of MLA.

use anyhow::Result;
use ferrofuse::reference::e4m3;
use ferrofuse::{Buffer, CacheAppend, Float16, KvScales, QkvProjection, Stream, bf16, f16};
use ferrofuse_tests::layer::AppendCase;
use ferrofuse_tests::{HALF_TYPES, Outcome, Random, Suite, Target, check_cases, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: every_value_gets_the_nearest_code, a_projection_quantises_as_the_append_does);
    register!(suite.each_path: wide_heads, latent_and_rotary_key_share_a_cache);
}

/// Every bit pattern, as a key under a scale for each head, and as a value under one scale.
fn every_value_gets_the_nearest_code(target: &Target) -> Outcome {
    fn check<T: Float16 + Into<f32>>(stream: &Stream) -> Outcome {
        let (shape, scales) = ([128, 4, 128], [1.0, 0.013, 7.3, 3e-5]);
        // An odd multiplier spreads each range of magnitudes over all heads.
        let values =
            Vec::from_iter((0..=u16::MAX).map(|bits| bytemuck::cast::<_, T>(bits.wrapping_mul(25_173))));
        let new = Buffer::from_slice(stream, &values, &shape)?;
        let slots = Buffer::from_slice(stream, &Vec::from_iter(0..128), &[128])?;
        let k_scales = Buffer::from_slice(stream, &scales, &[4])?;
        let (mut k, mut v) = (Buffer::zeros(stream, &shape)?, Buffer::zeros(stream, &shape)?);
        CacheAppend::with_fp8_cache::<T, i32>(
            &new,
            &new,
            &mut k,
            &mut v,
            KvScales::new(&k_scales, 1.0),
            &slots,
        )
        .run(stream)?;
        for (name, cache, scales) in [("k_cache", k, scales), ("v_cache", v, [1.0; 4])] {
            let code = |(index, &value): (usize, &T)| e4m3::code(value.into() / scales[index / 128 % 4]);
            same(name, &cache.to_vec(stream)?, &Vec::from_iter(values.iter().enumerate().map(code)))?;
        }
        Ok(())
    }
    check::<f16>(&target.stream()?).and(check::<bf16>(&target.stream()?))
}

fn random_buffer(stream: &Stream, random: &mut Random, shape: &[usize]) -> Result<Buffer<bf16>> {
    let values = Vec::from_iter(random.normals(shape.iter().product()).into_iter().map(bf16::from_f32));
    Ok(Buffer::from_slice(stream, &values, shape)?)
}

/// X holds one 1 in each row, so the projection is exact whichever kernel computes it.
fn a_projection_quantises_as_the_append_does(target: &Target) -> Outcome {
    let (stream, cache, scales) = (&target.stream()?, [2, 4, 2, 32], [0.01, 0.5]);
    let ones = Vec::from_iter((0..3 * 64).map(|index| bf16::from_f32(f32::from(u8::from(index % 65 == 0)))));
    let x = Buffer::from_slice(stream, &ones, &[3, 64])?;
    let weights = random_buffer(stream, &mut Random::new(0), &[8 * 32, 64])?;
    let slots = Buffer::from_slice(stream, &[5, -1, 2], &[3])?;
    let [mut q, mut same_q] = [Buffer::zeros(stream, &[3, 4, 32])?, Buffer::zeros(stream, &[3, 4, 32])?];
    let [mut k, mut v] = [Buffer::<bf16>::zeros(stream, &cache)?, Buffer::zeros(stream, &cache)?];
    let [mut k_codes, mut v_codes] = [Buffer::zeros(stream, &cache)?, Buffer::zeros(stream, &cache)?];
    QkvProjection::new(&x, &weights, &mut q, &mut k, &mut v, &slots).run(stream)?;
    let kv_scales = KvScales::new(scales[0], scales[1]);
    QkvProjection::with_fp8_cache(&x, &weights, &mut same_q, &mut k_codes, &mut v_codes, kv_scales, &slots)
        .run(stream)?;
    same("q", &same_q.to_vec(stream)?, &q.to_vec(stream)?)?;
    for (name, codes, values, scale) in
        [("k_cache", k_codes, k, scales[0]), ("v_cache", v_codes, v, scales[1])]
    {
        let expected =
            Vec::from_iter(values.to_vec(stream)?.iter().map(|value| e4m3::code(value.to_f32() / scale)));
        same(name, &codes.to_vec(stream)?, &expected)?;
    }
    Ok(())
}

fn wide_heads(target: &Target) -> Outcome {
    check_cases(target, [264, 512, 576].map(|size| AppendCase::new(HALF_TYPES[size / 8 % 2], [5, 3, size])))
}

fn latent_and_rotary_key_share_a_cache(target: &Target) -> Outcome {
    let (stream, random) = (&target.stream()?, &mut Random::new(0));
    let (latent, rotary) =
        (random_buffer(stream, random, &[2, 1, 512])?, random_buffer(stream, random, &[2, 1, 64])?);
    let slots = Buffer::from_slice(stream, &[3, 0], &[2])?;
    let mut cache = Buffer::zeros(stream, &[2, 2, 1, 576])?;
    let (first_columns, last_columns) = cache.view_mut().split_at(3, 512)?;
    CacheAppend::new(&latent, &rotary, first_columns, last_columns, &slots).run(stream)?;
    let (latent, rotary) = (latent.to_vec(stream)?, rotary.to_vec(stream)?);
    let expected =
        [&latent[512..], &rotary[64..], &[bf16::ZERO; 2 * 576], &latent[..512], &rotary[..64]].concat();
    same("cache", &cache.to_vec(stream)?, &expected)
}
