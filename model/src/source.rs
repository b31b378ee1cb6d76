//! A model's files, in a folder or on the hub.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::{Archive, CONFIGS, same_file};
use crate::config::{Config, Quantization};
use crate::error::{Error, Result, refuse};
#[cfg(feature = "hub")]
use crate::hub::Repository;
use crate::json::Object;
use crate::weights;

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const MODEL_OPT_CONFIG: &str = "hf_quant_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER_FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A model's files in Hugging Face's layout. Opening them reads and checks the config, and no weights.
#[derive(Debug)]
pub struct Source {
    place: Place,
    config: Config,
    eos_tokens: Vec<u32>,
}

#[derive(Debug)]
enum Place {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Repository),
}

impl Source {
    /// Opens a folder or, if there is none of that name, the model with that id (`OWNER/NAME`) on the hub.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let place = Place::find(model.as_ref())?;
        let json = Object::read(&place.require(CONFIG)?)?;
        let mut config = Config::read(&json)?;
        if config.quantization.is_none()
            && let Some(path) = place.file(MODEL_OPT_CONFIG)?
        {
            config.quantization = Some(Quantization::model_opt(&Object::read(&path)?)?);
        }
        if let Some(adapter) = place.file(ADAPTER_CONFIG)? {
            refuse!(
                "{} describes an adapter, which would be ignored; merge it into the weights first",
                adapter.display()
            );
        }
        let generation = place.json(GENERATION_CONFIG)?;
        let text = json.object("text_config").ok().flatten().unwrap_or_default();
        let eos_tokens = eos_tokens(&generation)?.or(eos_tokens(&json)?).or(eos_tokens(&text)?);
        Ok(Self { place, config, eos_tokens: eos_tokens.unwrap_or_default() })
    }

    /// Applies [`Config::with_fp8_cache`] to the model that is loaded from here.
    pub fn with_fp8_cache(self) -> Result<Self> {
        Ok(Self { config: self.config.with_fp8_cache()?, ..self })
    }

    /// The model's architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The tokens that end a sequence, from `generation_config.json`, or else from `config.json`.
    pub fn eos_tokens(&self) -> &[u32] {
        &self.eos_tokens
    }

    /// Downloads the weights that are not yet on this machine, and reports the bytes done and in all.
    /// [`Model::load`](crate::Model::load) does that too, but reports nothing of it.
    pub fn download(&self, mut progress: impl FnMut(u64, u64)) -> Result<()> {
        self.archive(&mut progress).map(drop)
    }

    /// Whether `path` leads to one of the files that are read, or would be if it existed. The CLI writes to none of them.
    #[doc(hidden)]
    pub fn holds(&self, path: &Path) -> Result<bool> {
        let weights = self.archive(&mut |_, _| ())?;
        let others =
            [GENERATION_CONFIG, ADAPTER_CONFIG, SINGLE_FILE].iter().chain(&CONFIGS).chain(&TOKENIZER_FILES);
        Ok(weights
            .files()
            .chain(others.map(|name| weights.path().with_file_name(name)))
            .any(|it| same_file(&it, path)))
    }

    /// The local path of one of the model's files, if it has it. The CLI copies those that it does not change.
    #[doc(hidden)]
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.place.file(name)
    }

    pub(crate) fn archive(&self, progress: &mut dyn FnMut(u64, u64)) -> Result<Archive> {
        if let [Some(file)] = &self.place.files(&[Path::new(SINGLE_FILE)], progress)?[..] {
            return Archive::open(file);
        }
        let Some(index) = self.place.file(INDEX)? else {
            return Err(self.place.lacks(&format!("{SINGLE_FILE} or {INDEX}; other formats are not read")));
        };
        let index = Archive::open(&index)?;
        weights::check_names(&mut self.config.clone(), &index.names())?;
        let shards: Vec<&Path> = index.shards().into_iter().collect();
        match self.place.files(&shards, progress)?.iter().position(Option::is_none) {
            Some(shard) => {
                Err(self.place.lacks(&format!("{}, which {INDEX} names", shards[shard].display())))
            }
            None => Ok(index),
        }
    }

    /// Reads the tokenizer and the chat template.
    #[cfg(feature = "text")]
    pub fn tokenizer(&self) -> Result<crate::Tokenizer> {
        let [tokenizer, settings, special_tokens, template] = TOKENIZER_FILES;
        let (tokenizer, template) = (self.place.require(tokenizer)?, self.place.file(template)?);
        let (settings, special_tokens) = (self.place.json(settings)?, self.place.json(special_tokens)?);
        crate::Tokenizer::read(&tokenizer, &settings, &special_tokens, template.as_deref())
    }
}

fn eos_tokens(json: &Object) -> Result<Option<Vec<u32>>> {
    json.typed("eos_token_id", "a token id or a list of them", |value| {
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let ids: Vec<i64> = ids.iter().map(Value::as_i64).collect::<Option<_>>()?;
        // Some configs say "none" with a negative id.
        Some(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
    })
}

/// Some of a model's files are optional, so a link whose target is lost must not pass for no file at all.
fn if_present(path: PathBuf) -> Result<Option<PathBuf>> {
    if path.is_symlink() && !path.exists() {
        refuse!("{} is a link to a file that does not exist", path.display());
    }
    Ok(Some(path).filter(|path| path.is_file()))
}

impl Place {
    fn find(model: &Path) -> Result<Self> {
        if model.is_dir() {
            return Ok(Self::Folder(model.to_owned()));
        }
        if model.exists() {
            refuse!("{} is a file; name the model's folder, which holds config.json", model.display());
        }
        #[cfg(feature = "hub")]
        if let Some(id) = model.to_str().filter(|id| Repository::is_id(id)) {
            return Repository::open(id).map(Self::Hub);
        }
        let hub = if cfg!(feature = "hub") { ", nor a hub id (OWNER/NAME)" } else { "" };
        refuse!("`{}` is not a folder{hub}", model.display())
    }

    /// The local path of each of these files that the model has.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn files(&self, names: &[&Path], progress: &mut dyn FnMut(u64, u64)) -> Result<Vec<Option<PathBuf>>> {
        match self {
            Self::Folder(folder) => names.iter().map(|name| if_present(folder.join(name))).collect(),
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.files(names, progress),
        }
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(self.files(&[Path::new(name)], &mut |_, _| ())?.pop().flatten())
    }

    fn require(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| self.lacks(name))
    }

    /// The keys of a file that a model need not have.
    fn json(&self, name: &str) -> Result<Object> {
        self.file(name)?.map_or_else(|| Ok(Object::default()), |path| Object::read(&path))
    }

    fn lacks(&self, what: &str) -> Error {
        Error::BadInput(match self {
            Self::Folder(folder) => format!("{} has no {what}", folder.display()),
            #[cfg(feature = "hub")]
            Self::Hub(repository) => format!("{repository} has no {what}"),
        })
    }
}
