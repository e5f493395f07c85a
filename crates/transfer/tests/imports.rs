//! Each folder of the engine uses only those after it.

use std::{fs, path::Path};

const FOLDERS: [&str; 8] =
    ["api", "runtime", "transport", "payload", "link", "memory", "protocol", "layout"];

fn sources(path: &Path) -> Vec<(String, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.display().to_string(), fs::read_to_string(path).unwrap())],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows `crate::`.
fn imported(text: &str) -> Vec<String> {
    let code: String = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let (mut depth, mut starts) = (0, vec![0]);
        for (at, c) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, ',') if !rest[at + 1..].trim_start().starts_with('}') => starts.push(at),
                _ => {}
            }
        }
        names.extend(starts.into_iter().flat_map(|at| words(&rest[at..]).next().map(String::from)));
    }
    names
}

#[test]
fn no_folder_imports_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    // A public name stands for the folder that it is exported from.
    let exports: Vec<Vec<_>> = lib
        .split("\npub use ")
        .skip(1)
        .map(|it| words(it.split(';').next().unwrap()).collect())
        .collect();
    let level = |name: &str| {
        let export = exports.iter().find(|names| names[1..].contains(&name));
        FOLDERS.iter().position(|folder| *folder == export.map_or(name, |names| names[0]))
    };
    let mut checked = 0;
    for entry in fs::read_dir(&root).unwrap().flatten().filter(|it| it.file_name() != "lib.rs") {
        // What lies outside these folders is below them all.
        let own = level(entry.file_name().to_str().unwrap()).unwrap_or(FOLDERS.len());
        for (file, text) in sources(&entry.path()) {
            for (name, level) in
                imported(&text).iter().filter_map(|name| Some((name, level(name)?)))
            {
                assert!(level >= own, "{file} imports {name} from {}", FOLDERS[level]);
                checked += 1;
            }
        }
    }
    assert!(checked > 100, "only {checked} imports were found");
}
