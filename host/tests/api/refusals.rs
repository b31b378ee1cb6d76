//! What the host can see is refused before anything is queued, with an error that names the argument and the rule.

use ferrofuse::ArgumentKind::{self, Layout, Overlap, Shape, Type, Value};
use ferrofuse::{
    Arch, Attention, Buffer, DType, Dequantize, Device, DualGemm, Element, Error, Merge, Nvfp4, Quantize,
    ScaleLayout, SimulatedCard, SimulatorOptions, Status, View, ViewMut, bf16, f16,
};

fn device() -> Device {
    Device::simulator(SimulatorOptions::new())
}

fn view<T: Element>(shape: &[usize]) -> View<'static, T> {
    View::placeholder(shape).unwrap()
}

fn output<T: Element>(shape: &[usize]) -> ViewMut<'static, T> {
    ViewMut::placeholder(shape).unwrap()
}

fn half(shape: &[usize]) -> View<'static, f16> {
    view(shape)
}

fn packed(rows: usize, k: usize) -> Nvfp4<'static> {
    Nvfp4::new(view(&[rows, k / 2]), view(&[rows, k / 16]))
}

#[track_caller]
pub fn refused<T: std::fmt::Debug>(
    result: ferrofuse::Result<T>,
    name: &str,
    kind: ArgumentKind,
    words: &str,
) {
    let error = result.unwrap_err();
    let text = error.to_string();
    assert!(error.is_bad_input() && text.contains(words), "{text}");
    let Error::Argument { argument, kind: found, .. } = error else { panic!("{text}") };
    assert_eq!((argument, found), (name, kind), "{text}");
}

fn gemm(a: &[usize], weights: &[usize], c: &[usize]) -> DualGemm<'static> {
    DualGemm::new(half(a), half(weights), half(weights), output::<f16>(c))
}

fn attention(q: &[usize], kv: &[usize]) -> Attention<'static> {
    Attention::new(half(q), half(kv), half(kv), output(q))
}

#[test]
fn dual_gemm_shapes() {
    let d = &device();
    refused(gemm(&[4, 64], &[32, 48], &[4, 32]).plan(d), "gate", Shape, "64 in `a`");
    refused(gemm(&[4, 64], &[64, 32], &[4, 32]).plan(d), "gate", Shape, "transposed");
    refused(gemm(&[4, 64], &[64], &[4, 1]).plan(d), "gate", Shape, "[N, K]");
    refused(gemm(&[], &[32, 64], &[32]).plan(d), "a", Shape, "one dimension");
    refused(gemm(&[4, 64], &[32, 64], &[32, 4]).plan(d), "c", Shape, "[4, 32]");
    refused(gemm(&[2, 4, 64], &[3, 32, 64], &[2, 4, 32]).plan(d), "a", Shape, "[3, M, K]");
    refused(gemm(&[4, 64], &[3, 32, 64], &[4, 32]).plan(d), "a", Shape, "group_offsets");
    refused(gemm(&[1 << 31, 8], &[8, 8], &[1 << 31, 8]).plan(d), "a", Shape, "2^31");
    refused(gemm(&[1 << 16, 1 << 15, 8], &[8, 8], &[1 << 16, 1 << 15, 8]).plan(d), "a", Shape, "2^31");
    let up =
        |shape| DualGemm::new(half(&[4, 64]), half(&[32, 64]), half(shape), output::<f16>(&[4, 32])).plan(d);
    refused(up(&[16, 64]), "up", Shape, "as `gate`");
    refused(up(&[64, 32]), "up", Shape, "transposed");
}

#[test]
fn dual_gemm_groups_and_alphas() {
    let d = &device();
    let grouped = |offsets| gemm(&[4, 64], &[3, 32, 64], &[4, 32]).group_offsets(view(offsets));
    refused(grouped(&[3]).plan(d), "group_offsets", Shape, "[4]");
    refused(grouped(&[4]).alphas(1.0, view(&[2])).plan(d), "alpha2", Shape, "each of the 3");
    let plain = || gemm(&[4, 64], &[32, 64], &[4, 32]);
    refused(plain().group_offsets(view(&[2])).plan(d), "gate", Shape, "[G, N, K]");
    refused(plain().alphas(f32::NAN, 1.0).plan(d), "alpha1", Value, "finite");
    refused(plain().alphas(view(&[4]), 1.0).plan(d), "alpha1", Shape, "one value");
}

#[test]
fn dual_gemm_types_and_strides() {
    let (d, a, weights, c) = (&device(), half(&[4, 64]), half(&[32, 64]), || output::<f16>(&[4, 32]));
    refused(DualGemm::new(a, view::<bf16>(&[32, 64]), weights, c()).plan(d), "gate", Type, "f16 or NVFP4");
    refused(DualGemm::new(a, weights, packed(32, 64), c()).plan(d), "up", Type, "`gate` is f16");
    refused(DualGemm::new(packed(4, 64), weights, weights, c()).plan(d), "gate", Type, "NVFP4");
    refused(DualGemm::warm_up(d, DType::F32, DType::F32), "a", Type, "f16, bf16 or NVFP4");
    let by_columns = half(&[64, 32]).permute(&[1, 0]).unwrap();
    refused(DualGemm::new(a, weights, by_columns, c()).plan(d), "up", Layout, "last stride");
    let one_row = c().strided(0, &[4, 32], &[0, 1]).unwrap();
    refused(DualGemm::new(a, weights, weights, one_row).plan(d), "c", Overlap, "share memory");
}

#[test]
fn nvfp4_operands() {
    let d = &device();
    let with_up = |up| DualGemm::new(half(&[4, 64]), packed(32, 64), up, output::<f16>(&[4, 32])).plan(d);
    let scaled = |scales| Nvfp4::new(view(&[32, 32]), view(scales));
    refused(with_up(scaled(&[32, 8])), "up.scales", Shape, "[32, 4]");
    refused(with_up(scaled(&[32, 4]).layout(ScaleLayout::Blocked)), "up.scales", Shape, "512 bytes");
    refused(with_up(scaled(&[512]).layout(ScaleLayout::Blocked)), "up.scales", Layout, "Rows");
    refused(with_up(packed(32, 64).divided_by(0.0)), "up.global_scale", Value, "divides");
    refused(with_up(packed(32, 64).multiplied_by(view(&[2]))), "up.global_scale", Shape, "one value");
    let mut odd = DualGemm::new(half(&[4, 24]), packed(32, 24), packed(32, 24), output::<f16>(&[4, 32]));
    refused(odd.run(&d.stream().unwrap()), "gate", Shape, "multiple of 16");
}

#[test]
fn conversions() {
    let d = &device();
    let quantize =
        |x, values, scales, global| Quantize::new(half(x), output(values), output(scales), output(global));
    refused(quantize(&[2, 24], &[2, 12], &[2, 1], &[1]).plan(d), "x", Shape, "multiple of 16");
    refused(quantize(&[2, 32], &[2, 32], &[2, 2], &[1]).plan(d), "values", Shape, "[2, 16]");
    refused(quantize(&[2, 32], &[2, 16], &[4], &[1]).plan(d), "scales", Shape, "[2, 2]");
    refused(quantize(&[2, 32], &[2, 16], &[2, 2], &[2]).plan(d), "global_scale", Shape, "one value");
    let given = Quantize::with_global_scale(half(&[2, 32]), output(&[2, 16]), output(&[2, 2]), -1.0);
    refused(given.plan(d), "global_scale", Value, "positive");
    refused(Dequantize::new(packed(2, 32), output::<f32>(&[2, 16])).plan(d), "out", Shape, "[2, 32]");
}

#[test]
fn attention_shapes_and_strides() {
    let (d, q) = (&device(), &[2, 4, 6, 64]);
    refused(attention(&[4, 6, 64], q).plan(d), "q", Shape, "q_offsets");
    refused(attention(q, &[9, 6, 64]).plan(d), "k", Shape, "kv_offsets");
    refused(attention(&[1, 1, 1, 60], &[1, 1, 1, 60]).plan(d), "q", Shape, "multiple of 8");
    refused(attention(&[1, 1, 1, 520], &[1, 1, 1, 520]).plan(d), "q", Shape, "512");
    refused(attention(q, &[2, 4, 6, 128]).plan(d), "k", Shape, "that of `q`");
    refused(attention(q, &[2, 4, 4, 64]).plan(d), "k", Shape, "must divide");
    refused(attention(q, &[2, 4, 0, 64]).plan(d), "k", Shape, "must divide");
    refused(attention(q, &[3, 4, 6, 64]).plan(d), "k", Shape, "sequences, 2");
    let with_v = |v| Attention::new(half(q), half(q), v, output(q)).plan(d);
    refused(with_v(half(&[2, 5, 6, 64])), "v", Shape, "as `k`");
    refused(with_v(half(&[2, 4, 6, 68]).slice(3, ..64).unwrap()), "v", Layout, "multiple of 8");
    refused(with_v(half(&[2, 4, 6, 72]).slice(3, 4..68).unwrap()), "v", Layout, "multiple of 16");
    refused(
        Attention::new(half(q), half(q), half(q), output(&[2, 6, 4, 64])).plan(d),
        "out",
        Shape,
        "as `q`",
    );
    refused(Attention::warm_up(d, DType::F16, 12), "head_dim", Shape, "multiple of 8");
}

#[test]
fn attention_options() {
    let d = &device();
    let dense = || attention(&[2, 4, 6, 64], &[2, 9, 3, 64]);
    refused(dense().scale(f32::INFINITY).plan(d), "scale", Value, "finite");
    refused(dense().softcap(-1.0).plan(d), "softcap", Value, "positive");
    refused(dense().splits(0).plan(d), "splits", Value, "at least 1");
    refused(dense().max_q_len(3).plan(d), "max_q_len", Value, "4 tokens");
    refused(dense().max_kv_len(8).plan(d), "max_kv_len", Value, "9 tokens");
    refused(dense().sinks(view(&[3])).plan(d), "sinks", Shape, "[6]");
    refused(dense().lse(output(&[2, 4, 6])).plan(d), "lse", Shape, "[2, 6, 4]");
    refused(dense().kv_lens(view(&[3])).plan(d), "kv_lens", Shape, "[2]");
    refused(dense().kv_lens(view(&[2, 2]).index(1, 0).unwrap()).plan(d), "kv_lens", Layout, "last stride");
    refused(dense().page_table(view(&[3, 1])).plan(d), "page_table", Shape, "[2, max_pages]");
    refused(
        attention(&[2, 4, 6, 64], &[5, 0, 3, 64]).page_table(view(&[2, 1])).plan(d),
        "k",
        Shape,
        "a page",
    );
    let ragged =
        |offsets| attention(&[7, 6, 64], &[9, 3, 64]).q_offsets(view(offsets)).kv_offsets(view(&[3]));
    refused(ragged(&[0]).plan(d), "q_offsets", Shape, "B + 1");
    refused(ragged(&[4]).plan(d), "kv_offsets", Shape, "[4]");
    refused(ragged(&[3]).kv_lens(view(&[3])).plan(d), "kv_lens", Shape, "[2]");
    refused(ragged(&[3]).lse(output(&[7, 6])).plan(d), "lse", Shape, "[6, 7]");
}

#[test]
fn attention_head_sizes_masks_and_fp8() {
    let (d, q, kv) = (&device(), &[2, 4, 6, 64], &[2, 9, 3, 64]);
    let with_v = |v, out| Attention::new(half(q), half(kv), half(v), output(out)).plan(d);
    refused(with_v(&[2, 9, 3, 72], &[2, 4, 6, 72]), "v", Shape, "at most 64");
    refused(with_v(&[2, 9, 3, 32], q), "out", Shape, "[2, 4, 6, 32]");
    let (latent, out) = (half(&[1, 2, 1, 576]), || output(&[1, 2, 1, 512]));
    refused(
        Attention::new(latent, latent, half(&[1, 2, 1, 512]), out()).plan(d),
        "q",
        Shape,
        "first columns",
    );
    refused(
        Attention::new(latent, latent, latent.slice(3, ..520).unwrap(), output(&[1, 2, 1, 520])).plan(d),
        "v",
        Shape,
        "512",
    );

    refused(attention(q, kv).chunk(0).plan(d), "chunk", Value, "at least 1");
    refused(attention(q, kv).alibi(view(&[3])).plan(d), "alibi", Shape, "[6]");
    for cap in [1e-38, f32::MAX] {
        refused(attention(q, kv).alibi(view(&[6])).softcap(cap).plan(d), "softcap", Value, "with `alibi`");
    }
    refused(attention(q, kv).tree_mask(view(&[2, 5, 5])).plan(d), "tree_mask", Shape, "[2, 4, 4]");
    refused(
        attention(&[2, 65, 6, 64], kv).tree_mask(view(&[2, 65, 65])).plan(d),
        "tree_mask",
        Shape,
        "at most 64",
    );
    refused(attention(q, kv).two_way_spans(view(&[2, 3])).plan(d), "two_way_spans", Shape, "[2, n, 2]");

    let fp8 =
        |q, kv, scales| Attention::with_fp8_cache(half(q), view(kv), view(kv), scales, output(q)).plan(d);
    refused(fp8(q, kv, ferrofuse::KvScales::new(view(&[2]), 1.0)), "k_scale", Shape, "3 KV heads");
    refused(fp8(q, kv, ferrofuse::KvScales::new(1.0, 0.0)), "v_scale", Value, "positive");
    let narrow = fp8(&[2, 4, 6, 72], &[2, 9, 3, 72], ferrofuse::KvScales::new(1.0, 1.0));
    assert!(matches!(narrow, Err(ferrofuse::Error::Unsupported { .. })), "{narrow:?}");
}

#[test]
fn merge_shapes() {
    let (d, part) = (&device(), (half(&[5, 2, 64]), view::<f32>(&[2, 5])));
    let with_second = |second| Merge::new(part, second, output(&[5, 2, 64])).plan(d);
    refused(with_second((half(&[4, 2, 64]), part.1)), "second.0", Shape, "[5, 2, 64]");
    refused(with_second((part.0, view(&[5, 2]))), "second.1", Shape, "[2, 5]");
    refused(Merge::new(part, part, output(&[5, 2, 32])).plan(d), "out", Shape, "[5, 2, 64]");
}

#[test]
fn an_empty_output_is_valid_and_launches_nothing() {
    let d = &device();
    let plans = [
        gemm(&[0, 64], &[32, 64], &[0, 32]).plan(d),
        gemm(&[4, 64], &[0, 64], &[4, 0]).plan(d),
        gemm(&[4, 64], &[0, 32, 64], &[4, 32]).group_offsets(view(&[1])).plan(d),
        attention(&[2, 0, 6, 64], &[2, 9, 3, 64]).plan(d),
        attention(&[0, 4, 6, 64], &[0, 9, 3, 64]).plan(d),
        Dequantize::new(packed(0, 32), output::<f32>(&[0, 32])).plan(d),
    ];
    for plan in plans.map(Result::unwrap) {
        assert_eq!((plan.kernels().count(), plan.workspace_bytes()), (0, 0));
    }
}

#[test]
fn a_refused_run_changes_nothing() {
    let stream = &device().stream().unwrap();
    let x = Buffer::from_slice(stream, &[1.0f32; 16], &[16]).unwrap();
    let mut values = Buffer::from_slice(stream, &[9; 8], &[8]).unwrap();
    let (mut scales, mut global) =
        (Buffer::zeros(stream, &[1]).unwrap(), Buffer::zeros(stream, &[1]).unwrap());

    let mut call = Quantize::new(&x, &mut values, &mut scales, &mut global);
    let bytes = call.plan(stream.device()).unwrap().workspace_bytes();
    let mut workspace = Buffer::zeros(stream, &[bytes, 2]).unwrap();
    let short = workspace.view_mut().slice(0, ..bytes / 2 - 1).unwrap();
    assert!(
        matches!(call.run_with(stream, short), Err(Error::WorkspaceTooSmall { needed, .. }) if needed == bytes)
    );
    refused(
        call.run_with(stream, workspace.view_mut().index(1, 0).unwrap()),
        "workspace",
        Layout,
        "contiguous",
    );
    refused(call.run(&device().stream().unwrap()), "x", ArgumentKind::Device, "another device");
    let mut call = Quantize::new(view::<f32>(&[16]), &mut values, &mut scales, &mut global);
    refused(call.run(stream), "x", ArgumentKind::Device, "placeholder");
    // SAFETY: the call is refused, so nothing is written through the view.
    let alias = unsafe { ViewMut::from_raw(x.view().address() + 63, &[1], &[1]) }.unwrap();
    refused(
        Quantize::new(&x, &mut values, alias, &mut global).run(stream),
        "scales",
        Overlap,
        "overlaps `x`",
    );

    assert_eq!(values.to_vec(stream).unwrap(), [9; 8]);
}

#[test]
fn views_stay_inside_their_memory() {
    let matrix = half(&[3, 4]);
    refused(matrix.slice(0, 2..4), "range", Shape, "0..3");
    refused(matrix.slice(1, ..=usize::MAX), "range", Shape, "0..4");
    refused(matrix.slice(2, ..), "dim", Shape, "[3, 4]");
    refused(matrix.index(1, 4), "index", Shape, "0..4");
    refused(matrix.permute(&[1, 1]), "order", Shape, "once");
    refused(matrix.reshape(&[5, 2]), "shape", Shape, "12 elements");
    refused(matrix.permute(&[1, 0]).unwrap().reshape(&[12]), "shape", Layout, "without a copy");
    refused(matrix.strided(1, &[3, 4], &[4, 1]), "strides", Layout, "has 12");
    refused(matrix.strided(usize::MAX, &[1], &[1]), "strides", Layout, "has 12");
    refused(matrix.slice(1, ..2).unwrap().strided(0, &[2], &[1]), "self", Layout, "contiguous");
    // SAFETY: none of these makes a view.
    unsafe {
        refused(View::<f32>::from_raw(0x1002, &[1], &[1]), "address", Layout, "multiple of 4");
        refused(View::<f32>::from_raw(0, &[1], &[1]), "address", Layout, "null");
        refused(View::<f32>::from_raw(u64::MAX - 3, &[2], &[1]), "address", Layout, "address space");
        refused(View::<f32>::from_raw(0x1000, &[2, 2], &[1]), "strides", Layout, "each dimension");
    }
    refused(
        Buffer::from_slice(&device().stream().unwrap(), &[1, 2, 3], &[2, 2]),
        "data",
        Shape,
        "3 elements",
    );
}

#[test]
fn hopper_code_is_refused_on_other_cards() {
    let ampere = Device::simulator(SimulatorOptions::new().card(SimulatedCard::Sm80));
    refused(ampere.with_arch(Arch::Sm90a), "arch", Value, "8.0");
    assert_eq!(device().with_arch(Arch::Sm80).unwrap().with_arch(Arch::Sm90a).unwrap().arch(), Arch::Sm90a);
}

#[test]
fn the_call_with_the_most_arguments_is_checked_to_its_end() {
    let weights = Nvfp4::new(view(&[3, 32, 32]), view(&[3, 32, 4])).multiplied_by(view(&[3]));
    let stream = device().stream().unwrap();
    let status = Status::new(&stream).unwrap();
    let mut call =
        DualGemm::new(packed(4, 64).multiplied_by(view(&[1])), weights, weights, output::<f16>(&[4, 32]))
            .alphas(view(&[3]), view(&[3]))
            .group_offsets(view(&[4]))
            .status(&status);
    assert!(call.plan(stream.device()).unwrap().kernel().is_some());
    refused(call.run_with(&stream, output(&[1 << 20])), "a", ArgumentKind::Device, "placeholder");
}

#[test]
fn a_global_divisor_is_positive_and_of_ordinary_size() {
    let plan = |divisor: f32| {
        Quantize::with_global_divisor(half(&[16]), output(&[8]), output(&[1]), divisor).plan(&device())
    };
    for (divisor, words) in
        [(0.0, "positive"), (-2.0, "positive"), (f32::NAN, "finite"), (1e-31, "1e-30"), (1e31, "1e30")]
    {
        refused(plan(divisor), "global_scale", Value, words);
    }
    assert!(plan(2688.0).is_ok());
}
