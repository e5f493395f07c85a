//! Where a model's files come from: a folder, or the hub through its cache.

mod cache;
mod hub;
mod settings;
mod text_file;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Cache, CacheDtype, ChatTemplate, Config, Error, KvShape, Result, Tokenizer};
use hub::Repository;
use settings::Settings;

/// Where older ModelOpt checkpoints say how they and their cache are quantised.
const QUANTISATION: &str = "hf_quant_config.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The file's name in the repository.
    pub file: &'a str,
    /// Bytes on disk so far.
    pub done: u64,
    /// The file's size, if the hub gave it.
    pub total: Option<u64>,
}

/// A model's files. Each is fetched when it is first needed, the weights by [`crate::Model::open`].
#[derive(Debug)]
pub struct Source {
    name: String,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Source {
    /// Finds the model `name`: a folder if there is one, else a repository on the hub.
    pub fn resolve(name: &str) -> Result<Self> {
        Self::resolve_with(name, Settings::from_environment)
    }

    fn resolve_with(name: &str, settings: impl FnOnce() -> Settings) -> Result<Self> {
        let path = Path::new(name);
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else if path.exists() {
            return Err(Error::NotFound(format!(
                "the model {name:?} is a file; give the folder that holds config.json, \
                 tokenizer.json and the safetensors weights"
            )));
        } else if hub::is_repository_name(name) {
            Place::Hub(Box::new(Repository::open(name, settings())?))
        } else {
            return Err(Error::NotFound(format!(
                "the model {name:?} is neither a folder nor a hub name such as \
                 HuggingFaceTB/SmolLM2-135M-Instruct"
            )));
        };
        Ok(Self { name: name.to_owned(), place })
    }

    /// The hub commit that the files come from; `None` for a folder.
    pub fn revision(&self) -> Option<&str> {
        match &self.place {
            Place::Folder(_) => None,
            Place::Hub(repository) => Some(repository.commit()),
        }
    }

    /// Reads `config.json`, and refuses a model whose forward pass is not supported.
    pub fn config(&self) -> Result<Config> {
        Config::from_json(self.config_json()?)
    }

    /// The shape of the KV cache, from `config.json` alone and whatever the quantisation.
    pub fn kv_shape(&self) -> Result<KvShape> {
        KvShape::from_json(self.config_json()?)
    }

    /// The cache of a model of any known type, from its config alone. `name` may also be a file
    /// that holds the config.
    pub fn cache_of(name: &str, dtype: CacheDtype) -> Result<Cache> {
        let (mut json, beside) = match Path::new(name) {
            file if file.is_file() => {
                let own = file.ends_with("config.json").then(|| file.with_file_name(QUANTISATION));
                (text_file::read_config(file)?, own.filter(|path| path.is_file()))
            }
            _ => {
                let source = Self::resolve(name)?;
                (source.config_json()?, source.file(QUANTISATION, &mut |_| {})?)
            }
        };
        if let Some(path) = beside {
            json.entry("quantization_config").or_insert(text_file::read_config(&path)?.into());
        }
        Cache::from_json(json, dtype)
    }

    fn config_json(&self) -> Result<Map<String, Value>> {
        let advice = "a model in the format of `transformers` has one";
        text_file::read_config(&self.required("config.json", advice, &mut |_| {})?)
    }

    /// Reads `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let advice = "`AutoTokenizer.from_pretrained(...).save_pretrained(...)` writes one";
        let path = self.required("tokenizer.json", advice, &mut |_| {})?;
        Tokenizer::parse(&text_file::read(&path)?, &path)
    }

    /// Reads the chat template, from its own file or from `tokenizer_config.json`.
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        let settings = self.file("tokenizer_config.json", &mut |_| {})?;
        let settings = settings.map(|path| text_file::read_object(&path)).transpose()?;
        let own_file = self.file("chat_template.jinja", &mut |_| {})?;
        let own_file = own_file.map(|path| text_file::read(&path)).transpose()?;
        ChatTemplate::new(own_file, &settings.unwrap_or_default()).ok_or_else(|| {
            Error::NotFound(format!(
                "the model {:?} has no chat template, neither as chat_template.jinja nor in \
                 tokenizer_config.json; use plain text, or an instruction-tuned model",
                self.name
            ))
        })
    }

    /// The safetensors files, downloaded if need be.
    pub(crate) fn weights(&self, progress: &mut dyn FnMut(Download<'_>)) -> Result<Vec<PathBuf>> {
        if let Some(single) = self.file(WEIGHTS, progress)? {
            return Ok(vec![single]);
        }
        let advice = "nor has it model.safetensors, and only safetensors weights are read";
        let index_path = self.required(WEIGHTS_INDEX, advice, progress)?;
        let index = text_file::read_object(&index_path)?;
        let shards = index.get("weight_map").and_then(Value::as_object).and_then(|map| {
            let inside = |name: &&str| {
                Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
            };
            map.values().map(|name| name.as_str().filter(inside)).collect::<Option<BTreeSet<_>>>()
        });
        let shards = shards.ok_or_else(|| {
            Error::Malformed(format!(
                "{}: `weight_map` must map each tensor to a file inside the model's folder",
                index_path.display()
            ))
        })?;
        let advice = "model.safetensors.index.json lists it, so the checkpoint is incomplete";
        shards.into_iter().map(|shard| self.required(shard, advice, progress)).collect()
    }

    fn required(
        &self,
        file: &str,
        advice: &str,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<PathBuf> {
        self.file(file, progress)?.ok_or_else(|| {
            let (name, file) = (&self.name, file.escape_debug());
            let offline = match &self.place {
                Place::Hub(repository) => repository.offline_reason(),
                Place::Folder(_) => None,
            };
            Error::NotFound(match offline {
                Some(reason) => {
                    format!("the cache has no {file} of the model {name:?}, and {reason}")
                }
                None => format!("the model {name:?} has no {file}; {advice}"),
            })
        })
    }

    fn file(&self, file: &str, progress: &mut dyn FnMut(Download<'_>)) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Place::Hub(repository) => repository.file(file, progress),
        }
    }
}

#[cfg(test)]
mod tests;
