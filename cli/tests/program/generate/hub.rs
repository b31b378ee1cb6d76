//! Models by their hub ids, from a mock hub.

use std::fs;

use serde_json::json;

use super::Counter;
use super::mock::{COMMIT, Hub, Mode};
use crate::support::{Folder, Outcome, backend, outcome};

const CACHE: &str = "home/hub/models--owner--model";

/// A hub that serves a model, and a folder in which the CLI keeps its cache.
struct Setup {
    folder: Folder,
    hub: Hub,
}

impl Setup {
    fn new(model: &Counter, shards: usize) -> Self {
        let folder = model.save(shards);
        Self { hub: Hub::serve(folder.path("model")), folder }
    }

    fn set(&self, mode: Mode) {
        self.hub.state.lock().unwrap().mode = mode;
    }

    fn run(&self, id: &str, variables: &[(&str, &str)]) -> Outcome {
        self.hub.state.lock().unwrap().requests.clear();
        let mut command = self.folder.command();
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", &self.hub.endpoint).env("HF_HOME", self.folder.path("home"));
        command.envs(variables.iter().copied());
        outcome(command.args(["generate", id, "--prompt", "a", "--max-tokens", "2", "--backend", &backend()]))
    }

    #[track_caller]
    fn works(&self, variables: &[(&str, &str)]) {
        assert_eq!(self.run("owner/model", variables).ends(0, &[]).stdout, "xy\n");
    }

    /// How many requests of the latest run hold `words`.
    fn requests(&self, words: &str) -> usize {
        self.hub.state.lock().unwrap().requests.iter().filter(|request| request.contains(words)).count()
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_shared_cache() {
    let setup = Setup::new(&Counter::new(), 2);
    setup.run("owner/model", &[("HF_HUB_OFFLINE", "1")]).ends(2, &["HF_HUB_OFFLINE"]);
    assert_eq!(setup.requests(""), 0);
    setup.works(&[]);
    let cache = setup.folder.path(CACHE);
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    let shard = cache.join("snapshots").join(COMMIT).join("shard-1.safetensors");
    assert!(fs::read_link(&shard).unwrap().starts_with("../../blobs"));
    assert_eq!(fs::read(shard).unwrap(), fs::read(setup.folder.path("model/shard-1.safetensors")).unwrap());

    setup.works(&[]);
    assert_eq!(setup.requests("GET"), 0);
    setup.works(&[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(setup.requests(""), 0);
    setup.set(Mode::Down);
    setup.works(&[]);
}

#[test]
fn failures_of_the_hub_are_explained() {
    let setup = Setup::new(&Counter::new(), 1);
    setup.run("owner/other", &[]).ends(2, &["`owner/other` is not a folder", "no such model"]);
    setup.set(Mode::Down);
    setup.run("owner/model", &[]).ends(1, &[&setup.hub.endpoint, "cannot be reached"]);
    setup.set(Mode::Gated);
    setup.run("owner/model", &[("HF_TOKEN", "wrong")]).ends(2, &["401", "HF_TOKEN"]);
    // The mock's storage refuses a request that carries the token.
    setup.works(&[("HF_TOKEN", "secret")]);
    fs::remove_dir_all(setup.folder.path(CACHE)).unwrap();
    fs::write(setup.folder.path("home/token"), "secret\n").unwrap();
    setup.works(&[]);
}

#[test]
fn a_download_that_breaks_off_is_resumed_and_never_taken_for_whole() {
    let setup = Setup::new(&Counter::new(), 1);
    setup.set(Mode::BreaksOffAfter(0));
    setup.run("owner/model", &[]).ends(1, &["cannot download", "model.safetensors"]);
    setup.run("owner/model", &[("HF_HUB_OFFLINE", "1")]).ends(2, &["cached copy", "no model.safetensors"]);
    setup.set(Mode::BreaksOffAfter(1000));
    setup.works(&[]);
    let size = setup.folder.path("model/model.safetensors").metadata().unwrap().len();
    assert_eq!(setup.requests("GET /storage") as u64, size.div_ceil(1000));
}

#[test]
fn refusals_come_before_the_weights_are_downloaded() {
    let cases = [
        (Counter::new().with_keys(json!({"model_type": "gpt2"})), 2, "gpt2"),
        (Counter::new().with_keys(json!({"max_position_embeddings": 2})), 2, "context"),
        (
            Counter::new().with_keys(json!({"hidden_size": 1 << 22, "vocab_size": 1 << 22, "head_dim": 8})),
            1,
            "memory",
        ),
        (Counter::new().with_tensor("model.norm.weight", None), 2, "model.norm.weight"),
    ];
    for (model, status, words) in cases {
        let setup = Setup::new(&model, 2);
        setup.run("owner/model", &[]).ends(status, &[words]);
        assert_eq!(setup.requests("shard"), 0);
    }
}

#[test]
fn an_index_cannot_name_a_file_outside_the_cache() {
    let setup = Setup::new(&Counter::new(), 2);
    let index = setup.folder.path("model/model.safetensors.index.json");
    fs::write(&index, fs::read_to_string(&index).unwrap().replace("shard-1", "../shard-1")).unwrap();
    setup.run("owner/model", &[]).ends(2, &["../shard-1.safetensors", "not a plain file name"]);
}
