//! The NVFP4 kernels divide without a division instruction. These inputs are where that could round wrongly.

use ferrofuse::reference::nvfp4;
use ferrofuse::{Buffer, Dequantize, Nvfp4, Quantize, Stream};

use crate::{Result, on_each_device};

/// Positive numbers of every exponent, subnormals included, with awkward significands.
fn awkward() -> impl Iterator<Item = f32> {
    let fractions = |exponent: u32| [1, 0x7f_ffff, exponent.wrapping_mul(0x9e37_79b9) >> 9 | 2];
    (0..255).flat_map(move |exponent| {
        fractions(exponent).map(|fraction| f32::from_bits(exponent << 23 | fraction))
    })
}

fn with_neighbours(x: f32) -> [f32; 3] {
    [x.next_down(), x, x.next_up()].map(|x| x.clamp(0.0, f32::MAX))
}

/// The global scale of each row.
#[derive(Clone, Copy)]
enum Global<'a> {
    Measured,
    Factors(&'a [f32]),
    Divisors(&'a [f32]),
}

/// Quantises each row of `x` with its own global scale, and compares with the reference.
fn compare(stream: &Stream, x: &[Vec<f32>], global: Global<'_>) -> Result {
    let (count, k) = (x.len(), x[0].len());
    let wide = Buffer::from_slice(stream, &x.concat(), &[count, 1, k])?;
    let mut codes = Buffer::zeros(stream, &[count, 1, k / 2])?;
    let mut scales = Buffer::zeros(stream, &[count, 1, k / 16])?;
    let mut globals = match global {
        Global::Measured => Buffer::zeros(stream, &[count]),
        Global::Factors(given) | Global::Divisors(given) => Buffer::from_slice(stream, given, &[count]),
    }?;
    match global {
        Global::Measured => Quantize::new(&wide, &mut codes, &mut scales, &mut globals).run(stream),
        Global::Factors(_) => {
            Quantize::with_global_scale(&wide, &mut codes, &mut scales, &globals).run(stream)
        }
        Global::Divisors(_) => {
            Quantize::with_global_divisor(&wide, &mut codes, &mut scales, &globals).run(stream)
        }
    }?;
    let (codes, scales, globals) = (codes.to_vec(stream)?, scales.to_vec(stream)?, globals.to_vec(stream)?);
    for (row, x) in x.iter().enumerate() {
        let expected = match global {
            Global::Measured => nvfp4::quantize(x, None),
            Global::Factors(given) => nvfp4::quantize(x, Some(given[row])),
            Global::Divisors(given) => nvfp4::quantize_with_global_divisor(x, given[row]),
        };
        let (expected, context) =
            (expected.unwrap(), format!("global scale {:e}, values {x:?}", globals[row]));
        let factor = if matches!(global, Global::Divisors(_)) { 1.0 / globals[row] } else { globals[row] };
        assert_eq!(factor, expected.global_scale, "{context}");
        assert_eq!(scales[row * k / 16..][..k / 16], expected.scales, "{context}");
        assert_eq!(codes[row * k / 2..][..k / 2], expected.codes, "{context}");
    }
    Ok(())
}

#[test]
fn codes_and_scales_round_as_the_reference_around_every_tie() -> Result {
    let globals: Vec<f32> = awkward().collect();
    let row = |global: f32| {
        let mut row = Vec::new();
        // Groups whose scale is to be 2^-9, 1.875 or 448, with values around the ties between codes.
        for (scale, tie) in
            [1.0 / 512.0, 1.875, 448.0].into_iter().flat_map(|scale| [0, 1].map(|half| (scale, half)))
        {
            let ties = [[0.25, 0.75, 1.25, 1.75, 0.0], [2.5, 3.5, 5.0, 6.0, 0.0]][tie];
            row.push(-(6.0 * (scale * global)).min(f32::MAX));
            row.extend(
                ties.into_iter().flat_map(|tie| with_neighbours((tie * global * scale).min(f32::MAX))),
            );
        }
        // Groups around ties between scales, and beyond both ends of their range.
        for scale in [1e-5, 1.5 / 512.0, 7.5 / 512.0, 1.0625, 1.1875, 432.0, 1e9] {
            row.extend(with_neighbours(scale * (6.0 * global)).into_iter().flat_map(|x| [x; 16]));
        }
        row
    };
    let x: Vec<_> = globals.iter().map(|&global| row(global)).collect();
    on_each_device(|device| compare(&device.stream()?, &x, Global::Factors(&globals)))?;

    let divisors: Vec<f32> = awkward().filter(|divisor| (1e-30..=1e30).contains(divisor)).collect();
    let x: Vec<_> = divisors.iter().map(|&divisor| row(1.0 / divisor)).collect();
    on_each_device(|device| compare(&device.stream()?, &x, Global::Divisors(&divisors)))
}

#[test]
fn a_measured_global_scale_rounds_as_the_reference() -> Result {
    // Odd multiples of 1344 subnormal units are ties when they are divided by 2688.
    let ties = (0..40).chain([1000, 1001, 3000, 3001]).map(|n| f32::from_bits(1344 * (2 * n + 1)));
    let x: Vec<_> =
        awkward().chain(ties).map(|amax| (1..=16).map(|part| amax / part as f32).collect()).collect();
    on_each_device(|device| compare(&device.stream()?, &x, Global::Measured))
}

#[test]
fn a_global_scale_that_divides_gives_the_rounded_quotient() -> Result {
    let globals: Vec<f32> = awkward().filter(|global| (1e-30..1e30).contains(global)).step_by(5).collect();
    let (codes, scales) =
        ([0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe].repeat(127), Vec::from_iter(0..127));
    let exact = nvfp4::dequantize(&codes, &scales, 1.0).unwrap();
    on_each_device(|device| {
        let (stream, count) = (&device.stream()?, globals.len());
        let (codes, scales) =
            (Buffer::from_slice(stream, &codes, &[1016])?, Buffer::from_slice(stream, &scales, &[127])?);
        let codes = codes.view().strided(0, &[count, 1, 1016], &[0, 0, 1])?;
        let scales = scales.view().strided(0, &[count, 1, 127], &[0, 0, 1])?;
        let divisors = Buffer::from_slice(stream, &globals, &[count])?;
        let mut out = Buffer::<f32>::zeros(stream, &[count, 1, exact.len()])?;
        Dequantize::new(Nvfp4::new(codes, scales).divided_by(&divisors), &mut out).run(stream)?;
        let pairs = globals.iter().flat_map(|global| exact.iter().map(move |x| (x, global)));
        for (actual, (x, global)) in out.to_vec(stream)?.into_iter().zip(pairs) {
            assert_eq!(actual.to_bits(), (x / global).to_bits(), "{x} / {global:e} gave {actual:e}");
        }
        Ok(())
    })
}
