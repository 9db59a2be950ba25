//! Checks the shape of the code: the runtime's modules form layers, and the programs on top of it
//! use only its public API.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the top down. A module may import only those after it, so there can be no cycle. No task
/// can be handed a whole `Replica` or `Service` either, since both are defined above `tasks`.
const LAYERS: [&str; 21] = [
    "testing",
    "web",
    "telemetry",
    "dynamic",
    "service",
    "admin",
    "replica",
    "tasks",
    "handles",
    "turn",
    "definition",
    "foreign",
    "handler",
    "record",
    "store",
    "bus",
    "config",
    "metrics",
    "random",
    "flaw",
    "model",
];

fn framework() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        let is_rust = path.extension().is_some_and(|extension| extension == "rs");
        return if is_rust {
            vec![path.to_owned()]
        } else {
            Vec::new()
        };
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path).unwrap() {
        files.extend(rust_files(&entry.unwrap().path()));
    }
    files
}

/// The code's tokens, without the colons of its paths. Comments are no tokens.
fn without_colons(code: TokenStream) -> Vec<TokenTree> {
    code.into_iter()
        .filter(|token| token.to_string() != ":")
        .collect()
}

/// The first word of each path in `word` or in `{a::b, c}`.
fn first_words(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(group) = token else {
        return vec![token.to_string()];
    };
    let tokens: Vec<TokenTree> = group.stream().into_iter().collect();
    let paths = tokens.split(|token| token.to_string() == ",");
    paths
        .filter_map(|path| path.first())
        .flat_map(first_words)
        .collect()
}

/// Adds the items of the crate's root that the code names, through `crate::` or through enough
/// `super::`. The code lies `depth` modules below the root.
fn add_root_items(code: TokenStream, depth: usize, items: &mut BTreeSet<String>) {
    let tokens = without_colons(code);
    let is = |index: usize, word: &str| {
        tokens
            .get(index)
            .is_some_and(|token| token.to_string() == word)
    };
    for (index, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module =
                group.delimiter() == Delimiter::Brace && index >= 2 && is(index - 2, "mod");
            add_root_items(group.stream(), depth + usize::from(is_module), items);
        }
        let after_crate = index >= 1 && is(index - 1, "crate");
        let after_supers =
            index >= depth && (index - depth..index).all(|before| is(before, "super"));
        if after_crate || after_supers {
            items.extend(first_words(token));
        }
    }
}

/// For each name that `lib.rs` exports, such as `Service`, the module that it comes from.
fn modules_of_exports(lib: &str) -> BTreeMap<String, String> {
    let tokens = without_colons(lib.parse().unwrap());
    let mut modules = BTreeMap::new();
    for statement in tokens.split(|token| token.to_string() == ";") {
        let Some(position) = statement
            .iter()
            .position(|token| token.to_string() == "use")
        else {
            continue;
        };
        let module = statement[position + 1].to_string();
        for name in first_words(statement.last().unwrap()) {
            modules.insert(name, module.clone());
        }
    }
    modules
}

/// The layers that some code imports.
fn imported_layers(
    code: &str,
    depth: usize,
    exports: &BTreeMap<String, String>,
) -> BTreeSet<String> {
    let mut items = BTreeSet::new();
    add_root_items(code.parse().unwrap(), depth, &mut items);
    let modules = items
        .into_iter()
        .map(|item| exports.get(&item).cloned().unwrap_or(item));
    modules
        .filter(|module| LAYERS.contains(&module.as_str()))
        .collect()
}

#[test]
fn each_module_of_the_runtime_imports_only_those_below_it() {
    let source = framework().join("pavane/src");
    let exports = modules_of_exports(&fs::read_to_string(source.join("lib.rs")).unwrap());
    let position = |module: &str| LAYERS.iter().position(|layer| *layer == module);

    let mut layers_seen = BTreeSet::new();
    let mut upward_imports = Vec::new();
    for file in rust_files(&source) {
        let path = file.strip_prefix(&source).unwrap().with_extension("");
        let modules: Vec<&str> = path
            .iter()
            .map(|part| part.to_str().unwrap())
            .filter(|part| *part != "mod")
            .collect();
        if modules == ["lib"] {
            continue;
        }
        let own = position(modules[0])
            .unwrap_or_else(|| panic!("`{}` has no place in LAYERS", modules[0]));
        layers_seen.insert(own);

        let code = fs::read_to_string(&file).unwrap();
        for layer in imported_layers(&code, modules.len(), &exports) {
            if position(&layer) < Some(own) {
                upward_imports.push(format!("{}.rs imports `{layer}`", path.display()));
            }
        }
    }
    assert_eq!(
        layers_seen.len(),
        LAYERS.len(),
        "a module in LAYERS is gone"
    );
    assert!(upward_imports.is_empty(), "{upward_imports:#?}");
}

#[test]
fn an_import_is_found_however_it_is_written() {
    let exports = modules_of_exports("pub use service::{Pool, Service}; pub use store::Sql;");
    let layers =
        |code: &str| -> Vec<String> { imported_layers(code, 2, &exports).into_iter().collect() };

    assert_eq!(layers("use crate::tasks::relay::Relay;"), ["tasks"]);
    assert_eq!(
        layers("use crate::{Service, bus::Bus, Sql};"),
        ["bus", "service", "store"]
    );
    assert_eq!(
        layers("fn f() { select! { _ = crate::replica::run() => {} } }"),
        ["replica"]
    );
    assert_eq!(layers("use super::super::admin::Operator;"), ["admin"]);
    assert_eq!(
        layers("mod tests { use super::super::super::web; }"),
        ["web"]
    );
    assert!(layers("mod tests { use super::super::web; }").is_empty());
    assert!(layers("/// See [`crate::Service`].\npub(crate) struct A;").is_empty());
}

#[test]
fn the_gateway_the_tracker_and_the_command_use_nothing_hidden_and_leak_nothing() {
    for program in ["gateway", "tracker", "cli"] {
        let files = rust_files(&framework().join(program).join("src"));
        assert!(!files.is_empty());
        for file in files {
            let code = fs::read_to_string(&file).unwrap();
            for forbidden in ["__private", "__runtime", "::leak", ".leak(", "mem::forget"] {
                assert!(
                    !code.contains(forbidden),
                    "{} uses {forbidden}",
                    file.display()
                );
            }
        }
    }
}
