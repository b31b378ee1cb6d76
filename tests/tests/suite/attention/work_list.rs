//! A work list that is built once, and used by many calls.

use anyhow::{Context, Result, ensure};
use ferrofuse::{Attention, DType, Device, Error, Fault, SimulatorOptions, Status, WorkList};
use ferrofuse_tests::attention::{AttentionCase, Keys, Lengths};
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target, check_all, register};
use itertools::iproduct;

use super::UNEVEN_KEYS;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: serves_every_layer, follows_updates_in_a_graph, stale_lists_stay_in_bounds, bad_lengths);
    register!(suite.each_path: is_not_made_in_a_capture);
    register!(suite.once: foreign_lists_are_refused);
}

/// Steps of one server, which all have the same shapes and bounds. Long sequences have more tasks than there are SMs.
fn steps(target: &Target, keys: Keys) -> [AttentionCase; 2] {
    let (most_queries, capacity) = (100, target.scaled(3000, 600));
    let steps = [[(2, capacity), (90, 130), (0, 0)], [(20, 20), (1, 0), (70, 150)]];
    steps.map(|lengths| {
        let case = AttentionCase {
            ragged: true,
            keys,
            heads: target.scaled((128, 8), (6, 1)),
            causal: true,
            bounds: Some((most_queries, capacity)),
            ..AttentionCase::new(&lengths)
        };
        let slots = if keys == Keys::Ragged {
            2 * capacity - case.kv_shape()[1]
        } else {
            capacity - case.longest().1
        };
        AttentionCase { spare: (most_queries - case.q_starts()[3], slots), ..case }
    })
}

/// A case on the device, with a list for it.
struct Layer {
    loaded: Loaded<AttentionCase>,
    list: WorkList,
}

impl Layer {
    fn new(target: &Target, case: &AttentionCase) -> Result<Self> {
        let loaded = Loaded::new(case, target, &case.inputs())?;
        // Tensors that have no memory yet are placeholders.
        let list = WorkList::new(&loaded.stream, &case.builder(&mut case.tensors())?)?;
        Ok(Self { loaded, list })
    }

    fn update(&mut self) -> Outcome {
        let Loaded { case, stream, tensors, .. } = &mut self.loaded;
        Ok(self.list.update(stream, &case.builder(tensors)?)?)
    }

    fn launch(&mut self) -> Outcome {
        let Loaded { case, stream, tensors, .. } = &mut self.loaded;
        let mut call = case.builder(tensors)?.work_list(&mut self.list);
        let plan = call.plan(stream.device())?;
        ensure!(plan.kernels().all(|kernel| kernel.name() != "attention_prepare"), "{plan:?}");
        Ok(call.run(stream)?)
    }
}

/// Each use of one list gives the bits of a call that builds its own, also where no list is needed.
fn serves_every_layer(target: &Target) -> Outcome {
    let uneven = UNEVEN_KEYS.map(|keys| steps(target, keys)[0].clone());
    let cases = uneven.into_iter().chain([AttentionCase::new(&[(3, 50)])]);
    check_all(cases.enumerate(), |(index, case)| {
        let (inputs, mut layer) = (case.inputs(), Layer::new(target, &case)?);
        let alone = case.check_with(target, &inputs)?;
        layer.loaded.stream.set_overlapping(index % 2 == 0);
        case.watched(target, || {
            layer.update()?;
            layer.launch()?;
            layer.launch()?;
            layer.loaded.finish()?.same_as(&alone).context("in the second use")?;
            layer.loaded.upload(&inputs)?;
            layer.launch()?;
            layer.loaded.finish()?.same_as(&alone).context("in the third use")
        })
    })
}

fn follows_updates_in_a_graph(target: &Target) -> Outcome {
    let cases = steps(target, Keys::Paged(16));
    let mut layer = Layer::new(target, &cases[0])?;
    let stream = layer.loaded.stream.clone();
    let mut step = || layer.update().and_then(|()| layer.launch());
    // This loads the kernels and grows the stream's workspace, which a capture may not do.
    step()?;
    // SAFETY: the stream is this thread's alone.
    let graph = unsafe { stream.capture(step) }?;
    check_all(cases.iter().rev(), |case| {
        let inputs = case.inputs();
        layer.loaded.upload(&inputs)?;
        // SAFETY: the graph's buffers are this thread's alone, and there are no raw views.
        unsafe { graph.replay(&stream) }?;
        case.verify(&inputs, &layer.loaded.finish()?)
    })
}

/// The fill that empties a new list would not run until the graph did.
fn is_not_made_in_a_capture(target: &Target) -> Outcome {
    let ([case, _], stream) = (steps(target, Keys::Paged(16)), target.stream()?);
    let mut tensors = case.tensors();
    let call = case.builder(&mut tensors)?;
    // SAFETY: the stream is this thread's alone.
    let result = unsafe { stream.capture(|| WorkList::new(&stream, &call).map(drop)) };
    ensure!(matches!(result, Err(Error::Capture { .. })), "a capture gave {result:?}");
    Ok(WorkList::new(&stream, &call).map(drop)?)
}

/// With a list from another step, or one whose update never ran, a call keeps within its memory.
fn stale_lists_stay_in_bounds(target: &Target) -> Outcome {
    check_all(iproduct!([Keys::Ragged, Keys::Paged(16)], [false, true]), |(keys, update_runs)| {
        let [old, new] = steps(target, keys);
        let (inputs, mut layer) = (new.inputs(), Layer::new(target, &old)?);
        let stream = layer.loaded.stream.clone();
        if update_runs {
            layer.update()?;
        } else {
            Attention::warm_up(&target.device, old.dtype, old.d)?;
            // SAFETY: the stream is this thread's alone.
            drop(unsafe { stream.capture(|| layer.update()) }?);
        }
        layer.loaded.upload(&inputs)?;
        layer.launch()?;
        layer.loaded.finish().context("with the stale list")?;

        layer.loaded.upload(&inputs)?;
        layer.update()?;
        layer.launch()?;
        new.verify(&inputs, &layer.loaded.finish()?).context("after the update")
    })
}

fn bad_lengths(target: &Target) -> Outcome {
    let [case, _] = steps(target, Keys::Cache);
    let (mut inputs, mut layer) = (case.inputs(), Layer::new(target, &case)?);
    inputs.kv_lens = Some(vec![-1, 130, i32::MAX]);
    layer.loaded.upload(&inputs)?;
    let Loaded { stream, tensors, .. } = &mut layer.loaded;
    let mut status = Status::new(stream)?;
    layer.list.update(stream, &case.builder(tensors)?.status(&status))?;
    ensure!(status.take(stream)?.contains(Fault::KvLength), "the update reported nothing");
    layer.launch()?;
    layer.loaded.finish().map(drop)
}

fn is_refused<T>(result: ferrofuse::Result<T>, words: &str) -> Outcome {
    let error = result.err().with_context(|| format!("a list that {words} was accepted"))?;
    let names_list = matches!(error, Error::Argument { argument: "work_list", .. });
    ensure!(names_list && error.to_string().contains(words), "{error}, instead of: {words}");
    Ok(())
}

fn foreign_lists_are_refused() -> Outcome {
    let target = Target::simulated(ferrofuse::SimulatedCard::Sm90, ferrofuse::Arch::Sm90a)?;
    let [case, _] = steps(&target, Keys::Ragged);
    let mut layer = Layer::new(&target, &case)?;
    let (stream, device) = (layer.loaded.stream.clone(), &target.device);
    is_refused(
        case.builder(&mut layer.loaded.tensors)?.work_list(&mut layer.list).run(&stream),
        "never updated",
    )?;
    layer.update()?;

    let mut twin = Loaded::on(stream.clone(), &case, &case.inputs())?;
    is_refused(case.builder(&mut twin.tensors)?.work_list(&mut layer.list).run(&stream), "other tensors")?;
    let larger_gpu = Device::simulator(SimulatorOptions::new().sm_count(132));
    let call = case.builder(&mut layer.loaded.tensors)?.work_list(&mut layer.list);
    is_refused(call.plan(&larger_gpu), "another device")?;

    let like = || case.clone();
    let others = [
        (AttentionCase { dtype: DType::F16, ..like() }, "element type"),
        (AttentionCase { heads: (6, 2), ..like() }, "number of heads"),
        (AttentionCase { d: 128, ..like() }, "head size"),
        (AttentionCase { lengths: Lengths(case.lengths.0[..2].to_vec()), ..like() }, "number of sequences"),
        (AttentionCase { spare: (case.spare.0 + 1, case.spare.1), ..like() }, "number of queries"),
        (AttentionCase { spare: (case.spare.0, case.spare.1 - 1), ..like() }, "size of cache"),
        (AttentionCase { keys: Keys::Cache, ..like() }, "kind or size of cache"),
        (AttentionCase { bounds: Some((99, 600)), ..like() }, "bound on queries"),
        (AttentionCase { bounds: Some((100, 599)), ..like() }, "bound on keys"),
        (AttentionCase { causal: false, ..like() }, "mask"),
        (AttentionCase { splits: Some(2), ..like() }, "number of splits"),
        (AttentionCase { invariant: true, ..like() }, "batch_invariant"),
    ];
    check_all(others, |(other, words)| {
        is_refused(layer.list.update(&stream, &other.builder(&mut other.tensors())?), words)?;
        is_refused(other.builder(&mut other.tensors())?.work_list(&mut layer.list).plan(device), words)
    })
}
