//! Takes a fixture's files apart and writes them again, changed. It shares no code with the readers
//! that it tests.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

#[derive(Clone)]
pub struct Tensor {
    pub dtype: String,
    pub shape: Vec<u64>,
    pub bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, Tensor>;

pub fn read_safetensors(path: &Path) -> Tensors {
    let file = fs::read(path).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
    header.remove("__metadata__");
    let tensor = |entry: Value| {
        let [start, end] = [0, 1].map(|at| entry["data_offsets"][at].as_u64().unwrap() as usize);
        Tensor {
            dtype: entry["dtype"].as_str().unwrap().into(),
            shape: serde_json::from_value(entry["shape"].clone()).unwrap(),
            bytes: data[start..end].into(),
        }
    };
    header.into_iter().map(|(name, entry)| (name, tensor(entry))).collect()
}

pub fn write_safetensors(path: &Path, tensors: &Tensors) {
    let mut header = Map::new();
    let mut data = Vec::new();
    for (name, Tensor { dtype, shape, bytes }) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    }
    let header = Value::from(header).to_string();
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())
        .unwrap();
}

/// Changes the tensors of a folder's `model.safetensors`.
pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut Tensors)) {
    let path = folder.join("model.safetensors");
    let mut tensors = read_safetensors(&path);
    edit(&mut tensors);
    write_safetensors(&path, &tensors);
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// Sets one key of a folder's `config.json`.
pub fn configure(folder: &Path, key: &str, value: Value) {
    edit_json(&folder.join("config.json"), |config| config[key] = value);
}

pub const INDEX: &str = "model.safetensors.index.json";

pub fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

/// Splits the tensors of a folder's `model.safetensors` into shards, round-robin.
pub fn shard(folder: &Path, count: usize) {
    let single = folder.join("model.safetensors");
    let mut shards = vec![Tensors::new(); count];
    let mut map = Map::new();
    for (at, (name, tensor)) in read_safetensors(&single).into_iter().enumerate() {
        map.insert(name.clone(), shard_name(at % count + 1, count).into());
        shards[at % count].insert(name, tensor);
    }
    for (number, tensors) in (1..).zip(&shards) {
        write_safetensors(&folder.join(shard_name(number, count)), tensors);
    }
    fs::write(folder.join(INDEX), json!({"weight_map": map}).to_string()).unwrap();
    fs::remove_file(single).unwrap();
}

/// A GGUF file that was written with the default alignment.
pub struct Gguf {
    keys: u64,
    metadata: Vec<u8>,
    pub tensors: Vec<GgufTensor>,
}

pub struct GgufTensor {
    pub name: String,
    pub type_code: u32,
    dimensions: Vec<u8>,
    /// With the padding that follows them.
    pub bytes: Vec<u8>,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).unwrap()
    }

    fn number(&mut self, bytes: usize) -> usize {
        self.bytes(bytes).iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
    }

    fn string(&mut self) -> &'a [u8] {
        let length = self.number(8);
        self.bytes(length)
    }

    fn skip_value(&mut self, type_code: usize) {
        match type_code {
            8 => _ = self.string(),
            9 => {
                let item_type = self.number(4);
                (0..self.number(8)).for_each(|_| self.skip_value(item_type));
            }
            _ => _ = self.bytes([1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][type_code]),
        }
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    pub fn read(path: &Path) -> Self {
        let file = fs::read(path).unwrap();
        let mut reader = Reader(&file[8..]);
        let tensors = reader.number(8);
        let keys = reader.number(8);
        for _ in 0..keys {
            reader.string();
            let type_code = reader.number(4);
            reader.skip_value(type_code);
        }
        let metadata = file[24..file.len() - reader.0.len()].to_vec();
        let mut record = || {
            let name = String::from_utf8(reader.string().into()).unwrap();
            let count = reader.number(4);
            let dimensions = reader.bytes(8 * count).into();
            let type_code = reader.number(4) as u32;
            (GgufTensor { name, type_code, dimensions, bytes: Vec::new() }, reader.number(8))
        };
        let (mut tensors, offsets): (Vec<_>, Vec<_>) = (0..tensors).map(|_| record()).unzip();
        let mut data = &file[(file.len() - reader.0.len()).next_multiple_of(32)..];
        for (tensor, &offset) in tensors.iter_mut().zip(&offsets).rev() {
            tensor.bytes = data.split_off(offset..).unwrap().into();
        }
        Self { keys: keys as u64, metadata, tensors }
    }

    pub fn rename_key(&mut self, old: &str, new: &str) {
        let old = string(old);
        let at = self.metadata.windows(old.len()).position(|bytes| bytes == old).unwrap();
        self.metadata.splice(at..at + old.len(), string(new));
    }

    /// `value` is in the form of the type that `type_code` names.
    pub fn add_key(&mut self, name: &str, type_code: u32, value: &[u8]) {
        self.metadata.extend([&string(name), &type_code.to_le_bytes()[..], value].concat());
        self.keys += 1;
    }

    pub fn add_f16(&mut self, name: String, Tensor { shape, bytes, .. }: Tensor) {
        let dimensions = shape.iter().rev().flat_map(|size| size.to_le_bytes()).collect();
        self.tensors.push(GgufTensor { name, type_code: 1, dimensions, bytes });
    }

    /// States `alignment`, and keeps to it unless it is 0.
    pub fn write(&self, path: &Path, alignment: u32) {
        let pad = |bytes: &mut Vec<u8>| {
            bytes.resize(bytes.len().next_multiple_of(alignment.max(1) as usize), 0);
        };
        let counts = [self.tensors.len() as u64, self.keys + 1].map(u64::to_le_bytes).concat();
        let stated = [4, alignment].map(u32::to_le_bytes).concat();
        let key = string("general.alignment");
        let mut file = [&b"GGUF\x03\0\0\0"[..], &counts, &self.metadata, &key, &stated].concat();
        let mut data = Vec::new();
        for GgufTensor { name, type_code, dimensions, bytes } in &self.tensors {
            file.extend(string(name));
            file.extend((dimensions.len() as u32 / 8).to_le_bytes());
            file.extend(dimensions);
            file.extend(type_code.to_le_bytes());
            file.extend((data.len() as u64).to_le_bytes());
            data.extend(bytes);
            pad(&mut data);
        }
        pad(&mut file);
        fs::write(path, [file, data].concat()).unwrap();
    }
}
