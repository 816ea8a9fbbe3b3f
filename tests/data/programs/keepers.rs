// Leaks in the way that its argument names: some more for each line on its input.
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

static EVENTS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static CACHE: OnceLock<Mutex<HashMap<usize, Vec<u8>>>> = OnceLock::new();

fn main() {
    let way = std::env::args().nth(1).unwrap();
    for (round, _) in std::io::stdin().lines().enumerate() {
        for id in 200 * round..200 * (round + 1) {
            match way.as_str() {
                "vec" => EVENTS.lock().unwrap().push("e".repeat(3000)),
                "map" => drop(CACHE.get_or_init(Default::default).lock().unwrap().insert(id, vec![1; 3000])),
                _ => std::mem::forget(std::hint::black_box(vec![1u8; 3000])),
            }
        }
        println!();
    }
}
