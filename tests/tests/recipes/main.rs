//! The recipes of `docs/recipes.md`. Each module holds one recipe, followed by its tests.
//!
//! To add a recipe:
//!
//! 1. Write a module here, and list it below.
//! 2. Add a `##` section to the page, with a link to the module's file.
//! 3. Copy the code to show into that section. Each block must stand verbatim in the module.

mod approval;
mod cancel;
mod large_files;
mod long_saga;
mod personal_data;
mod read_model;
mod shared_events;
mod transaction;
mod webhook;

use std::fs;

use pavane_tests::source;

const FOLDER: &str = "tests/tests/recipes";

/// One `##` section of the page.
struct Recipe {
    /// The name of the file that the section links to.
    file: String,
    blocks: Vec<String>,
}

fn recipes() -> Vec<Recipe> {
    let page = fs::read_to_string(source("docs/recipes.md")).unwrap();
    let mut recipes = Vec::new();
    for section in page.split("\n## ").skip(1) {
        let Some((_, link)) = section.split_once(&format!("](../{FOLDER}/")) else {
            panic!("this recipe has no link to its module:\n{section}");
        };
        let (file, _) = link.split_once(')').unwrap();

        let mut blocks = Vec::new();
        for fenced in section.split("\n```").skip(1).step_by(2) {
            let (_language, code) = fenced.split_once('\n').unwrap();
            blocks.push(format!("\n{code}\n"));
        }
        recipes.push(Recipe {
            file: file.into(),
            blocks,
        });
    }
    recipes
}

#[test]
fn each_block_of_the_page_stands_verbatim_in_its_module() {
    for Recipe { file, blocks } in recipes() {
        let module = fs::read_to_string(source(FOLDER).join(&file)).unwrap();
        assert!(!blocks.is_empty(), "the recipe of {file} shows no code");
        for block in blocks {
            assert!(module.contains(&block), "{file} does not hold this:{block}");
        }
    }
}

#[test]
fn the_page_and_this_program_have_the_same_recipes() {
    let mut on_page: Vec<String> = recipes().into_iter().map(|recipe| recipe.file).collect();
    on_page.sort();

    let mut compiled = Vec::new();
    for line in include_str!("main.rs").lines() {
        if let Some(module) = line.strip_prefix("mod ") {
            compiled.push(module.replace(';', ".rs"));
        }
    }
    assert_eq!(on_page, compiled);
}
