// Holds 48 MiB in a Rust collection, and waits for its input to end.
mod yard {
    pub struct Stack<T>(pub Vec<T>);

    impl Stack<Vec<u8>> {
        #[inline(never)]
        pub fn load(&mut self) {
            self.0.push(vec![1u8; 4096]);
        }
    }
}

fn main() {
    let mut stack = yard::Stack(Vec::new());
    for _ in 0..12288 {
        stack.load();
    }
    std::io::stdin().read_line(&mut String::new()).unwrap();
    std::hint::black_box(&stack.0);
}
