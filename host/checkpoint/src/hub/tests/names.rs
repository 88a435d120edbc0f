//! What a name means: addresses, revisions, bare names, quant tags and companion files.

use super::*;
use crate::hub::mock::OLDER_COMMIT;
use crate::hub::select::Selection;

#[test]
fn an_address_is_read_as_the_name_that_it_shows() {
    let harness = Harness::new(&[]);
    let read = |model: &str| full_name(model, &harness.settings, Matching::Lenient);
    let on_mirror = format!("{}/a/b/tree/v1", harness.hub.endpoint);
    for (model, expected) in [
        ("hf.co/a/b:Q6_K", "a/b:Q6_K"),
        ("hf.co/a/b:latest", "a/b"),
        ("huggingface.co/a/b@refs/pr/7:Q6_K", "a/b@refs/pr/7:Q6_K"),
        ("a/b:Q6_K@v1", "a/b@v1:Q6_K"),
        ("a/b:m@2.gguf", "a/b:m@2.gguf"),
        ("hf://a/b/q/m.gguf", "a/b:q/m.gguf"),
        ("HTTPS://www.HuggingFace.co/a/b/?library=transformers#usage", "a/b"),
        ("https://huggingface.co/a/b?show_file_info=q%2Fm.gguf", "a/b:q/m.gguf"),
        ("https://huggingface.co/a/b/tree/main/Q4_K_M", "a/b@main:Q4_K_M/"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F7", "a/b@refs/pr/7"),
        ("https://huggingface.co/a/b/blob/refs/pr/7/m.gguf", "a/b@refs/pr/7:m.gguf"),
        ("https://huggingface.co/a/b/blob/release%2F2/m.gguf", "a/b@release/2:m.gguf"),
        ("https://hf.co/a/b/resolve/v1/q/my%20m.gguf?download=true", "a/b@v1:q/my m.gguf"),
        ("https://huggingface.co/a/b/blob/main/model-00001-of-00002.safetensors", "a/b@main"),
        (&on_mirror, "a/b@v1"),
    ] {
        assert_eq!(read(model).unwrap().to_string(), expected);
        assert_eq!(read(expected).unwrap().to_string(), expected);
    }
    for page in [
        "a",
        "datasets/a",
        "spaces/a/b",
        "a/b/discussions/3",
        "a/b/blob/main/other.safetensors",
        "a/b/blob/main/%2E%2E/m.gguf",
        "a/b/tree/%2E%2E",
    ] {
        let outcome = read(&format!("https://huggingface.co/{page}"));
        assert!(matches!(outcome, Err(HubError::NotAModelPage(_))), "{page}");
    }
    assert!(matches!(read("https://hf.co.test/a/b"), Err(HubError::ForeignAddress(_))));
    assert!(matches!(read("a/b@../c"), Err(HubError::UnsafeName(_))));
}

#[test]
fn a_tag_means_the_model_with_just_that_tag_and_never_a_companion() {
    let companions = [
        "mmproj-Q8_0.gguf",
        "m.mmproj-BF16.gguf",
        "m-imatrix.gguf",
        "m-BF16.imatrix.gguf",
        "mtp-m-Q8_0.gguf",
        "eagle3-m-Q8_0.gguf",
        "MTP/m-BF16.gguf",
        "m-Q8_0-MTP.gguf",
    ];
    let chosen = |variant: &str, models: &[&str]| {
        let name = HubName::parse(&format!("{REPO}{variant}")).unwrap();
        let selection = Selection::choose(&name, &[models, &companions].concat());
        selection.ok().map(|it| it.entry().to_owned())
    };
    for (variant, models) in [
        ("", &["m-Q8_0.gguf"][..]),
        (":Q8_0", &["m-Q8_0.gguf", "m-MTP-Q8_0.gguf", "m-Q4_K-Q8_0.gguf"]),
        (":Q8_0", &["m-MTP-Q8_0.gguf", "m-Q4_0.gguf"]),
        (":q4_k_m", &["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.i1-Q4_K_M.gguf", "m-Q4_K_M-v2.gguf"]),
        (":UD-Q4_K_M", &["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"]),
        (":Q4_K_XL", &["m-UD-Q4_K_XL.gguf", "m-Q4_K.gguf"]),
        (":Q2_K", &["m_q2_k.gguf", "m-IQ2_K.gguf", "m-Q2_K_L.gguf"]),
        (":IQ2_XS", &["m-IQ2_XS-imatrix.gguf", "m-F16.gguf"]),
        (":F16", &["m-F16.gguf", "m-F16-Q4_0.gguf"]),
        (":Q4_0", &["Q4_0/m.gguf", "UD-Q4_0/m.gguf", "Q4_0/m-UD-Q4_0.gguf"]),
        (":a/", &["a/m-Q4_0.gguf", "aa/m-Q4_0.gguf"]),
        (":MTP-m-Q8_0", &["mtp-m-Q8_0.gguf", "m-Q8_0.gguf"]),
        (":mmproj-Q8_0.gguf", &["mmproj-Q8_0.gguf", "m-Q8_0.gguf"]),
    ] {
        assert_eq!(chosen(variant, models).as_deref(), Some(models[0]), "{variant}");
    }
    assert_eq!(chosen(":BF16", &["m-Q8_0.gguf"]), None);
    assert_eq!(chosen(":Q4_0", &["m-Q4_0.gguf", "m-instruct-Q4_0.gguf"]), None);
    assert!(Harness::new(&["m-Q4_0-mtp.gguf"]).get(":Q4_0").is_ok());
}

#[test]
fn a_cached_file_does_not_stand_in_for_one_that_the_tag_fits_better() {
    let files = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"];
    for is_another_clients in [false, true] {
        let mut harness = Harness::new(&files);
        harness.get(":UD-Q4_K_M").and(harness.get(":Q4_K_XL")).unwrap();
        let record = harness.in_repo(&format!(".forebay/{COMMIT}/gguf-names-1"));
        let golden = "m-UD-Q4_K_M.gguf\nm-Q4_K_M.gguf\nm-UD-Q4_K_XL.gguf\n";
        assert_eq!(fs::read_to_string(&record).unwrap(), golden);
        if is_another_clients {
            fs::remove_file(record).unwrap();
            harness.assert_needs_no_network(":UD-Q4_K_M");
        }
        assert!(matches!(harness.remove(":Q4_K_M"), Err(HubError::Choose { .. })));
        harness.settings.offline = true;
        assert_eq!(harness.get(":Q4_K_M").is_ok(), is_another_clients);
        harness.settings.offline = false;
        assert!(harness.get(":Q4_K_M").unwrap().ends_with(files[1]));
        harness.assert_needs_no_network(":Q4_K_XL");
        assert_eq!(harness.remove(":Q4_K_XL").unwrap(), 200_000);
    }
}

#[test]
fn a_revision_is_fetched_listed_and_removed_apart_from_main() {
    let harness = Harness::new(PLAIN);
    harness.hub.state().older_files =
        vec![("config.json".into(), content("config.json")), (WEIGHTS.into(), "older".into())];
    let names = || Vec::from_iter(harness.listed().into_iter().map(|(name, _)| name));

    let by_hash = format!("@{OLDER_COMMIT}");
    assert_eq!(fs::read(harness.get(&by_hash).unwrap().join(WEIGHTS)).unwrap(), b"older");
    assert!(!harness.in_repo("refs").exists());
    assert_eq!(names(), [format!("{REPO}{by_hash}")]);
    assert_eq!(harness.get_named("model").unwrap(), harness.file(OLDER_COMMIT, ""));
    harness.assert_gets_whole_weights();
    assert_eq!(harness.pull("@refs/pr/7").unwrap().path, Some(harness.file(OLDER_COMMIT, "")));
    assert_eq!(fs::read_to_string(harness.in_repo("refs/refs/pr/7")).unwrap(), OLDER_COMMIT);
    assert_eq!(names(), [REPO.into(), format!("{REPO}@refs/pr/7")]);
    for revision in ["", "@main", "@refs/pr/7", &by_hash, &by_hash[..9]] {
        harness.assert_needs_no_network(revision);
    }
    assert!(matches!(harness.get("@v2"), Err(HubError::NoSuchRevision { .. })));

    for unknown in ["@v1", "@fed"] {
        assert!(matches!(harness.remove(unknown), Err(HubError::NotCached { .. })));
    }
    assert_eq!(harness.remove("@refs/pr/7").unwrap(), 5);
    assert_eq!(harness.listed(), [(REPO.into(), 400_002)]);
}

#[test]
fn a_bare_name_means_the_one_cached_repository_that_has_it() {
    let harness = Harness::new(&["m-Q4_0.gguf"]);
    assert!(matches!(harness.get_named("model"), Err(HubError::NoSuchPath(_))));
    let path = harness.get("").unwrap();
    for name in ["model", "MODEL:q4_0", "model@main"] {
        assert_eq!(harness.get_named(name).unwrap(), path);
    }

    let other = harness.settings.cache.join("models--other--model");
    fs::create_dir_all(other.join("blobs")).unwrap();
    assert_eq!(harness.get_named("model").unwrap(), path);
    assert!(matches!(harness.cache().remove("model"), Err(HubError::SeveralOwners { .. })));
    fs::create_dir_all(other.join("snapshots").join(COMMIT)).unwrap();
    let message = harness.get_named("model:Q4_0").unwrap_err().to_string();
    assert!(message.ends_with("other/model:Q4_0\n  owner/model:Q4_0"), "{message}");
}

#[test]
fn nothing_is_removed_by_a_name_that_only_suggests_it() {
    let harness = Harness::new(&["m-Q4_0.gguf"]);
    let path = harness.get("").unwrap();
    for name in [
        "MODEL",
        "mod",
        "owner/model:latest",
        "hf.co/owner/model/blob/main/README.md",
        "hf.co/owner/model/blob/main",
    ] {
        assert!(harness.cache().remove(name).is_err() && path.exists(), "{name}");
    }
    let removed = harness.cache().remove("hf.co/owner/model/blob/main/m-Q4_0.gguf").unwrap();
    assert_eq!((&*removed.name, path.exists()), ("owner/model@main:m-Q4_0.gguf", false));
}
