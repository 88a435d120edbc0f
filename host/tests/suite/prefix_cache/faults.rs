//! Bad files, bad folders, the size limit, and several sessions on one folder.

use std::fs::File;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use forebay::{ErrorKind, RequestId};

use super::*;

/// An entry of the Llama fixture, in whole blocks of the disk.
fn entry_bytes(folder: &Path) -> u64 {
    entries(folder).values().next().unwrap().len().next_multiple_of(4 * KIB)
}

#[test]
fn a_bad_entry_costs_one_recomputation_and_one_warning() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage, &str); 6] = [
        ("lfm2", |bytes| *bytes.iter_mut().nth_back(40).unwrap() ^= 1, "damaged"),
        ("gemma3", |bytes| bytes[300] ^= 0x40, "damaged"),
        ("llama", |bytes| bytes[52] ^= 1, "damaged"),
        ("llama", |bytes| bytes.truncate(bytes.len() / 2), "damaged"),
        ("lfm2", Vec::clear, "damaged"),
        ("llama", |bytes| bytes[15] = b'2', "not an entry of this version"),
    ];
    let prompt = prompt(&[(0, 100)]);
    for (name, damage, cause) in damages {
        let model = model(name);
        let folder = scratch();
        let options = cached(folder.path());
        let expected = ask_anew(&model, &options, &prompt).logits;
        for path in entries(folder.path()).keys() {
            let mut bytes = fs::read(path).unwrap();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        let answer = ask_anew(&model, &options, &prompt);
        assert!(answer.logits == expected && answer.computed == 100, "{name}");
        let found = warnings();
        assert!(found.len() == 1 && found[0].contains(cause), "{name}: {found:?}");
        let answer = ask_anew(&model, &options, &prompt);
        assert!(answer.logits == expected && answer.computed <= 16, "{name} was not repaired");
        assert_eq!(warnings(), [""; 0]);
    }
}

#[test]
fn any_one_entry_may_be_damaged_or_be_another() {
    let prompt = prompt(&[(0, 70)]);
    for name in ["gemma3", "lfm2"] {
        let model = model(name);
        let folder = scratch();
        let options = cached(folder.path());
        let expected = ask_anew(&model, &options, &prompt).logits;
        let read = |path: PathBuf| (fs::read(&path).unwrap(), path);
        let sound: Vec<_> = entries(folder.path()).into_keys().map(read).collect();
        let mut resumed_in_part = 0;
        for (index, (bytes, path)) in sound.iter().enumerate() {
            let mut flipped = bytes.clone();
            flipped[bytes.len() - 40] ^= 1;
            for bad in [&flipped, &sound[(index + 1) % sound.len()].0] {
                sound.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
                fs::write(path, bad).unwrap();
                let answer = ask_anew(&model, &options, &prompt);
                assert!(answer.logits == expected && warnings().len() <= 1, "{name}");
                resumed_in_part += usize::from((17..70).contains(&answer.computed));
            }
        }
        assert!(resumed_in_part > 0, "{name}");
    }
}

#[test]
fn the_least_recently_used_goes_first_and_no_other_file_is_touched() {
    let model = model("llama");
    let folder = scratch();
    let [a, b, c] = [1, 2, 3].map(|seed| prompt(&[(seed, 96)]));
    ask_anew(&model, &cached(folder.path()), &a);
    let options = cached(folder.path()).prefix_cache_size(7 * entry_bytes(folder.path()) + 1);
    let names = ["notes.txt", "a.prefix", &format!("{}.prefix", "A".repeat(64))];
    let foreign = names.map(|name| folder.path().join(name));
    for path in &foreign {
        let file = File::create(path).unwrap();
        file.set_len(MIB).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    let link = folder.path().join(format!("{}.prefix", "0".repeat(64)));
    symlink(&foreign[0], &link).unwrap();

    let found = [&b, &a, &c, &a, &c].map(|prompt| ask_anew(&model, &options, prompt).computed);
    assert_eq!(found, [96, 1, 96, 1, 1]);
    assert!(entries(folder.path()).len() <= 7 + 3);
    assert!(foreign.iter().chain([&link]).all(|path| path.metadata().unwrap().len() == MIB));
    assert!(computed(&model, &options, &b) >= 64);
    assert_eq!(warnings(), [""; 0]);
}

#[test]
fn a_cache_that_is_too_small_keeps_the_start_of_a_prompt_and_says_so() {
    let model = model("llama");
    let folder = scratch();
    let prompt = prompt(&[(0, 200)]);
    ask_anew(&model, &cached(folder.path()), &prompt);
    let options = cached(folder.path()).prefix_cache_size(3 * entry_bytes(folder.path()) + 4 * KIB);
    // The first trims the folder, and the second would evict its own prefix.
    for resumed in [96, 96] {
        assert_eq!(computed(&model, &options, &prompt), 200 - resumed);
        let found = warnings();
        assert!(found.len() == 1 && found[0].contains("--prefix-cache-size"), "{found:?}");
        assert_eq!(entries(folder.path()).len(), 3);
    }
    // Entries from the future are no reason to refuse new ones.
    let tomorrow = SystemTime::now() + Duration::from_secs(86_400);
    for path in entries(folder.path()).keys() {
        File::open(path).unwrap().set_modified(tomorrow).unwrap();
    }
    let other = super::prompt(&[(1, 90)]);
    assert_eq!([0, 1].map(|_| computed(&model, &options, &other)), [90, 1]);
}

#[test]
fn a_folder_that_takes_no_write_is_still_read() {
    let model = model("llama");
    let folder = scratch();
    let options = cached(folder.path());
    ask_anew(&model, &options, &prompt(&[(0, 64)]));
    // Permissions would not stop root.
    let ledger = folder.path().join("forebay-prefix-cache.lock");
    fs::remove_file(&ledger).unwrap();
    fs::create_dir(&ledger).unwrap();
    assert_eq!(computed(&model, &options, &prompt(&[(0, 200)])), 200 - 64);
    let found = warnings();
    assert!(found.len() == 1 && found[0].contains("could not write"), "{found:?}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
}

#[test]
fn a_new_folder_and_its_files_are_private_and_a_bad_one_is_refused() {
    let model = model("llama");
    let parent = scratch();
    let folder = parent.path().join("new/cache");
    ask_anew(&model, &cached(&folder), &prompt(&[(0, 40)]));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path()).collect();
    assert_eq!(mode(&folder), 0o700);
    assert_eq!(files.iter().map(|path| mode(path)).collect::<Vec<_>>(), [0o600; 3]);

    for (options, kind, words) in [
        (cached(&files[0]), ErrorKind::Failed, "it is not a folder"),
        (cached(&files[0].join("below")), ErrorKind::Failed, "another folder"),
        (cached(Path::new("")), ErrorKind::Failed, "another folder"),
        (cached(&folder).prefix_cache_size(0), ErrorKind::Usage, "--prefix-cache-size is 0"),
        (plain().prefix_cache_size(MIB), ErrorKind::Usage, "give --prefix-cache too"),
    ] {
        let error = model.load(&options).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn sessions_that_evict_each_other_keep_their_bits_and_the_size() {
    const SIZE: u64 = 100 * KIB;
    let model = model("llama");
    let folder = scratch();
    let options = cached(folder.path()).prefix_cache_size(SIZE);
    let prompts = [1, 2, 3, 1, 2, 3].map(|user| prompt(&[(0, 40), (user, 90)]));
    let answers = |options: &Options| {
        let mut session = model.load(options).unwrap();
        prompts.each_ref().map(|prompt| ask(&mut session, prompt).logits)
    };
    let expected = answers(&plain());
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                assert!(answers(&options) == expected);
                assert!(warnings().iter().all(|warning| !warning.contains("could not use")));
            });
        }
    });
    let bytes: u64 = entries(folder.path()).values().map(Metadata::len).sum();
    assert!((1..=SIZE).contains(&bytes), "{bytes}");
}

#[test]
fn a_prompt_that_resumes_in_another_sequence_stores_its_own_blocks() {
    let model = model("llama");
    let folder = scratch();
    let options = cached(folder.path()).sequences(2).chunk(32);
    let prompts = [1, 2].map(|user| prompt(&[(0, 64), (user, 64)]));
    let mut session = model.load(&options).unwrap();
    let paused = session.submit(request(&prompts[0])).unwrap();
    (0..2).for_each(|_| session.step().unwrap());
    session.pause(paused).unwrap();
    // It takes the sequence, for the prefix that they share.
    let other = session.submit(request(&prompts[1])).unwrap();
    assert_eq!(session.cached_tokens(other).unwrap(), 64);
    session.resume(paused).unwrap();
    (0..8).for_each(|_| session.step().unwrap());
    assert_eq!(prompts.map(|prompt| computed(&model, &options, &prompt)), [1, 1]);
}

/// Each token, with the bits of its log-probability.
type Scored = Vec<(u32, u32)>;

/// Serves `prompts` together, while `upset` does as it likes between steps.
fn serve(
    mut session: Session,
    prompts: &[Vec<u32>],
    mut upset: impl FnMut(Session, RequestId) -> Session,
) -> Vec<Scored> {
    let mut answers = vec![Scored::new(); prompts.len()];
    let mut waiting = prompts.iter().enumerate().peekable();
    let mut running = Vec::new();
    while waiting.peek().is_some() || !running.is_empty() {
        if let Some((index, prompt)) = waiting.next_if(|_| session.has_room()) {
            running.push((index, session.submit(request(prompt).logprobs(0)).unwrap()));
        }
        session = upset(session, running[0].1);
        session.step().unwrap();
        running.retain(|&(index, id)| {
            while let Some(token) = session.next_token(id).unwrap() {
                answers[index].push((token.id, token.logprob.unwrap().to_bits()));
            }
            session.finish(id).unwrap().inspect(|_| session.release(id).unwrap()).is_none()
        });
    }
    answers
}

/// `FOREBAY_EDITS=N` tries N times as many seeds.
#[test]
fn no_seeded_mix_of_forks_pauses_restarts_and_lost_entries_changes_a_bit() {
    let scale: u64 = std::env::var("FOREBAY_EDITS").map_or(1, |scale| scale.parse().unwrap());
    let cases = ["gemma3", "lfm2", "gpt-oss", "mistral"].into_iter().cycle();
    for (seed, name) in (0..4 * scale).zip(cases) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut prompts = vec![prompt(&[(0, 400)])];
        for fork in 1..7 {
            let earlier = &prompts[rng.usize(..prompts.len())];
            let kept = rng.usize(..=earlier.len().min(420));
            prompts.push([&earlier[..kept], &prompt(&[(fork, rng.usize(1..80))])].concat());
        }
        let model = model(name);
        let exact = plain().prefer_cached_experts(0.9).assume_cached_experts(2);
        let expected = serve(model.load(&exact).unwrap(), &prompts, |session, _| session);

        let folder = scratch();
        let options = exact.prefix_cache(folder.path()).sequences(rng.u32(1..4));
        let options = options.chunk(rng.u32(40..400));
        let options = if rng.bool() { options.draft(model.clone()) } else { options };
        let found = serve(model.load(&options).unwrap(), &prompts, |mut session, id| {
            match (rng.u8(..16), rng.choice(entries(folder.path()).into_keys())) {
                (0, _) => return session.restart().unwrap(),
                (1 | 2, _) => session.pause(id).and_then(|()| session.resume(id)).unwrap(),
                (3 | 4, _) => _ = session.evict_cached_prefix(1),
                (5 | 6, Some(path)) => fs::remove_file(path).unwrap(),
                (7 | 8, Some(path)) => {
                    let file = File::options().write(true).open(path).unwrap();
                    file.write_all_at(b"damage", 220).unwrap();
                }
                _ => {}
            }
            session
        });
        assert!(found == expected, "{name}, seed {seed}");
    }
}
