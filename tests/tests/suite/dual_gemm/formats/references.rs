//! The references of the formats, against values worked out by hand.

use anyhow::ensure;
use ferrofuse::DType::{Bf16, F16, F32};
use ferrofuse::GateUpLayout;
use ferrofuse::reference::{DualGemm, Fp8, Int4, Linear, Mxfp4, Pick};
use ferrofuse_tests::{Outcome, Suite, register, same};

pub fn register(suite: &mut Suite) {
    register!(suite.once: fp8_blocks, fp8_accuracy_rule, mxfp4, int4_packings, int4_rounding, gate_and_up_in_one_tensor);
}

fn fp8_blocks() -> Outcome {
    // Every code is 2, and there are 2 by 2 blocks, of which three are cut short.
    let (codes, shape) = ([0x40; 129 * 130], [1, 129, 130]);
    let values = Fp8::per_block(&codes, &[1.0, 2.0, 3.0, 4.0], shape)?.to_vec();
    let corners = [(127, 127), (127, 128), (128, 127), (128, 128)].map(|(row, k)| values[130 * row + k]);
    same("corners", &corners, &[2.0, 4.0, 6.0, 8.0])?;
    same("rows", &Fp8::per_row(&[0x7E, 0x81], &[0.5, 512.0], [1, 2, 1])?.to_vec(), &[224.0, -1.0])?;
    same("matrices", &Fp8::per_tensor(&[0x38; 4], &[3.0, 5.0], [2, 2, 1])?.to_vec(), &[3.0, 3.0, 5.0, 5.0])?;
    ensure!(Fp8::per_block(&codes, &[1.0], shape).is_err(), "one scale serves four blocks");
    Ok(())
}

/// Only the product of two FP8 operands may be off by 5e-4.
fn fp8_accuracy_rule() -> Outcome {
    let one = Fp8::per_tensor(&[0x38], &[1.0], [1; 3])?;
    let passes = |linear: Linear<'_>, c: f32| {
        anyhow::Ok(linear.evaluate(Pick::All, Pick::All)?.compare(&[c][..])?.passed())
    };
    let (both, weights_only) = (Linear::new(one, one, [1; 3]), Linear::new(&[1.0f32][..], one, [1; 3]));
    same(
        "verdicts",
        &[passes(both, 1.0004)?, passes(both, 1.0006)?, passes(weights_only, 1.0004)?],
        &[true, false, false],
    )
}

fn mxfp4() -> Outcome {
    let decoded =
        |scale: u8, dtype| anyhow::Ok(Mxfp4::new(&[0xF1; 16], &[scale], [1, 1, 32], dtype)?.to_vec());
    same("under 4", &decoded(129, Bf16)?[..2], &[2.0, -24.0])?;
    same("beyond f16", &decoded(141, F16)?[..2], &[8192.0, f32::NEG_INFINITY])?;
    same("the least", &decoded(0, Bf16)?[..1], &[f32::MIN_POSITIVE / 4.0])?;
    ensure!(decoded(255, Bf16)?.iter().all(|value| value.is_nan()), "byte 255 is not NaN");
    Ok(())
}

/// The same 8 by 8 weights in each packing: `q` is `row + k`, `z` is `2 row`, and `s` is `row + 1`.
fn int4_packings() -> Outcome {
    let (shape, scales) = ([1, 8, 8], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    let weights = |z: fn(i32) -> i32| {
        Vec::from_iter((0..64).map(|i| ((i / 8 + i % 8 - z(i / 8)) * (i / 8 + 1)) as f32))
    };
    let counting_up =
        |first: u32| [0, 1, 2, 3, 4, 5, 6, 7].map(|step| (first + step * 0x1111_1111).cast_signed());
    let (along_k, awq_columns) = (counting_up(0x7654_3210), counting_up(0x7531_6420));
    let [zeros, awq_zeros, gptq_zeros] =
        [0xECA8_6420u32, 0xEA62_C840, 0xDB97_531F].map(|word| [word.cast_signed()]);
    for (name, tensor, expected) in [
        ("symmetric", Int4::compressed_tensors(&along_k, None, &scales, shape, F32)?, weights(|_| 8)),
        (
            "zero points",
            Int4::compressed_tensors(&along_k, Some(&zeros), &scales, shape, F32)?,
            weights(|row| 2 * row),
        ),
        ("AWQ", Int4::awq(&awq_columns, &awq_zeros, &scales, shape, F32)?, weights(|row| 2 * row)),
        ("GPTQ", Int4::gptq(&along_k, &gptq_zeros, &scales, shape, F32)?, weights(|row| 2 * row)),
    ] {
        same(name, &tensor.to_vec(), &expected)?;
    }
    Ok(())
}

/// The scale 1 + 3/512 is exact in f16, and 1 + 1/128 in bf16. Seven times that is 7 + 1.75/32.
fn int4_rounding() -> Outcome {
    let first = |dtype| {
        anyhow::Ok(Int4::compressed_tensors(&[15], None, &[1.0 + 3.0 / 512.0], [1, 1, 8], dtype)?.to_vec()[0])
    };
    same("weights", &[first(F32)?, first(Bf16)?], &[7.0 + 21.0 / 512.0, 7.0 + 2.0 / 32.0])
}

fn gate_and_up_in_one_tensor() -> Outcome {
    let (a, sizes) = (&[1.0f32, 1.0][..], [1, 2, 1]);
    let values =
        |problem: DualGemm<'_>| anyhow::Ok(problem.batched(2).evaluate(Pick::All, Pick::All)?.to_vec());
    let apart = values(DualGemm::new(a, &[1.0f32, 2.0, 5.0, 6.0][..], &[3.0f32, 4.0, 7.0, 8.0][..], sizes))?;
    for (layout, both) in [
        (GateUpLayout::Halves, [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]),
        (GateUpLayout::Interleaved, [1.0, 3.0, 2.0, 4.0, 5.0, 7.0, 6.0, 8.0]),
    ] {
        same("c", &values(DualGemm::from_gate_up(a, &both[..], layout, sizes))?, &apart)?;
    }
    Ok(())
}
