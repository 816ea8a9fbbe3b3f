import java.util.ArrayList;
import java.util.List;

/** Keeps everything until the heap is full. */
public class Hoard {
    public static void main(String[] args) throws InterruptedException {
        List<byte[][]> kept = new ArrayList<>();
        while (true) {
            kept.add(new byte[64][8192]);
            Thread.sleep(30);
        }
    }
}
