import java.util.*;
import java.util.stream.*;

/** A fixed number of requests, each of which builds, groups and formats rows, beside a catalog. */
public class Requests {
    record Item(int id, String name) {}

    static volatile Object latest;

    public static void main(String[] args) {
        List<Item> catalog = IntStream.range(0, 600_000).mapToObj(n -> new Item(n, "item " + n)).toList();
        for (int request = 0; request < 2_000_000; request++) {
            Map<Integer, String> groups = IntStream.range(0, 200)
                .mapToObj(n -> catalog.get(n * 997))
                .collect(Collectors.groupingBy(
                    item -> item.id() % 7, Collectors.mapping(Item::name, Collectors.joining(","))));
            latest = groups.toString();
        }
    }
}
