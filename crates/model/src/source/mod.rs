//! Where a model's files come from: a folder, or the hub through its cache.

mod hub;
mod text_file;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Map, Value};

use crate::checkpoint::AdapterFiles;
use crate::{Cache, CacheDtype, ChatTemplate, Config, Error, Result, Tokenizer};
pub use hub::Download;
use hub::{Repository, Settings};

/// Where older ModelOpt checkpoints say how they and their cache are quantised.
const QUANTISATION: &str = "hf_quant_config.json";
const ADAPTER: &str = "adapter_config.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// A model's files. Each is fetched when it is first needed, the weights by [`crate::Model::open`].
#[derive(Debug)]
pub struct Source {
    name: String,
    place: Place,
    /// The model that an adapter names, if it is saved without one.
    base: OnceLock<Option<Box<Source>>>,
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

    fn resolve_with(name: &str, settings: impl FnOnce() -> Result<Settings>) -> Result<Self> {
        let path = Path::new(name);
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else if path.exists() {
            return Err(Error::NotFound(format!(
                "the model {name:?} is a file; give the folder that holds config.json, \
                 tokenizer.json and the safetensors weights"
            )));
        } else if hub::is_repository_name(name) {
            Place::Hub(Box::new(Repository::open(name, settings()?)?))
        } else {
            return Err(Error::NotFound(format!(
                "the model {name:?} is neither a folder nor a hub name such as \
                 HuggingFaceTB/SmolLM2-135M-Instruct"
            )));
        };
        Ok(Self { name: name.to_owned(), place, base: OnceLock::new() })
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

    /// The cache of a model of any known type, from its config alone. `name` may also be a file
    /// that holds the config.
    pub fn cache_of(name: &str, dtype: CacheDtype) -> Result<Cache> {
        let (mut json, beside) = match Path::new(name) {
            file if file.is_file() => {
                let own = file.ends_with("config.json").then(|| file.with_file_name(QUANTISATION));
                (text_file::read_object(file)?, own.filter(|path| path.is_file()))
            }
            _ => {
                let source = Self::resolve(name)?;
                (source.config_json()?, source.file(QUANTISATION, &mut |_| {})?)
            }
        };
        if let Some(path) = beside {
            json.entry("quantization_config").or_insert(text_file::read_object(&path)?.into());
        }
        Cache::from_json(json, dtype)
    }

    fn config_json(&self) -> Result<Map<String, Value>> {
        let advice = "a model in the format of `transformers` has one";
        text_file::read_object(&self.required("config.json", advice, &mut |_| {})?)
    }

    /// Reads `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let advice = "`AutoTokenizer.from_pretrained(...).save_pretrained(...)` writes one";
        let path = self.required("tokenizer.json", advice, &mut |_| {})?;
        Tokenizer::parse(&text_file::read(&path)?, &path, &self.tokenizer_settings()?)
    }

    /// Older tokenizers keep their special tokens in a file of their own.
    fn tokenizer_settings(&self) -> Result<Map<String, Value>> {
        let mut settings = optional_object(self.file("tokenizer_config.json", &mut |_| {})?)?;
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(optional_object(self.file("special_tokens_map.json", &mut |_| {})?)?);
        }
        Ok(settings)
    }

    /// The tokens with which the model ends an answer.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let generation =
            Value::from(optional_object(self.file("generation_config.json", &mut |_| {})?)?);
        let config = Value::from(self.config_json()?);
        let ids = [&generation, &config, &config["text_config"]].map(|it| &it["eos_token_id"]);
        let ids = ids
            .into_iter()
            .flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        Ok(ids.filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    pub(crate) fn adapter(
        &self,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<Option<AdapterFiles>> {
        let Some(path) = self.own_file(ADAPTER, progress)? else { return Ok(None) };
        let advice = "it has an adapter_config.json, and only safetensors adapters are read";
        let weights = self.required("adapter_model.safetensors", advice, progress)?;
        Ok(Some(AdapterFiles { config: text_file::read_object(&path)?, weights }))
    }

    /// Reads the chat template, from its own file or from `tokenizer_config.json`.
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        let read =
            |file| self.file(file, &mut |_| {})?.map(|path| text_file::read(&path)).transpose();
        let own_files =
            [read("chat_template.jinja")?, read("additional_chat_templates/tool_use.jinja")?];
        ChatTemplate::new(own_files, &self.tokenizer_settings()?).ok_or_else(|| {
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
        match self.own_file(file, progress)? {
            None => self.base()?.map_or(Ok(None), |base| base.own_file(file, progress)),
            own => Ok(own),
        }
    }

    fn base(&self) -> Result<Option<&Self>> {
        if let Some(known) = self.base.get() {
            return Ok(known.as_deref());
        }
        let adapter = match self.own_file("config.json", &mut |_| {})? {
            None => optional_object(self.own_file(ADAPTER, &mut |_| {})?)?,
            Some(_) => Map::new(),
        };
        let name = adapter.get("base_model_name_or_path").and_then(Value::as_str);
        let base = name.map(Self::resolve).transpose()?.map(Box::new);
        Ok(self.base.get_or_init(|| base).as_deref())
    }

    fn own_file(
        &self,
        file: &str,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Place::Hub(repository) => repository.file(file, progress),
        }
    }
}

/// Empty if there is no such file.
fn optional_object(path: Option<PathBuf>) -> Result<Map<String, Value>> {
    path.map_or(Ok(Map::new()), |path| text_file::read_object(&path))
}

#[cfg(test)]
mod tests;
