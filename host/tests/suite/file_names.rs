//! Which files a path stands for, where they have unusual names or companions.

use std::fs;
use std::path::Path;

use forebay_checkpoint::Checkpoint;

use crate::fixture::{Fixture, scratch};
use crate::rewrite::{Gguf, shard, shard_name};

fn files_of(path: &Path) -> Result<Vec<String>, String> {
    let checkpoint = Checkpoint::open(path).map_err(|error| error.to_string())?;
    let names = checkpoint.files().iter().map(|file| file.path.file_name().unwrap());
    Ok(names.map(|name| name.to_str().unwrap().to_owned()).collect())
}

#[test]
fn a_shard_of_any_name_stands_for_the_model_whose_index_names_it() {
    for stem in ["model.safetensors", "weights"] {
        let folder = Fixture::named("llama").safetensors().unwrap();
        let at = |name: &str| folder.path().join(name);
        shard(folder.path(), 2);
        let renamed = |text: &str| text.replace("model-0", &format!("{stem}-0"));
        let names = [1, 2].map(|number| {
            let name = shard_name(number, 2);
            fs::rename(at(&name), at(&renamed(&name))).unwrap();
            renamed(&name)
        });
        let index = at("model.safetensors.index.json");
        fs::write(&index, renamed(&fs::read_to_string(&index).unwrap())).unwrap();
        assert_eq!(files_of(&at(&names[1])).unwrap(), names);

        fs::remove_file(index).unwrap();
        let missing =
            format!("/{}.safetensors.index.json: missing", stem.split('.').next().unwrap());
        let message = files_of(&at(&names[1])).unwrap_err();
        assert!(message.contains(&missing), "{message}");
    }
}

#[test]
fn a_folder_stands_for_its_model_whatever_companions_it_has() {
    let model = Fixture::named("llama").gguf().unwrap();
    let folder = scratch();
    let add = |name: &str| fs::copy(&model, folder.path().join(name)).unwrap();
    for name in ["m-Q8_0.gguf", "m.mmproj-f16.gguf", "mtp-m-Q8_0.gguf", "m-imatrix.gguf"] {
        add(name);
    }
    // Only its header says what this one is.
    let mut projector = Gguf::read(&model);
    projector.rename_key("general.architecture", "general.architecturf");
    projector.add_key("general.architecture", 8, &[&4u64.to_le_bytes()[..], b"clip"].concat());
    projector.write(&folder.path().join("encoder.gguf"), 32);
    assert_eq!(files_of(folder.path()).unwrap(), ["m-Q8_0.gguf"]);

    add("m-Q4_0.gguf");
    let message = files_of(folder.path()).unwrap_err();
    assert!(message.contains("several models: m-Q4_0.gguf, m-Q8_0.gguf\n"), "{message}");
}
