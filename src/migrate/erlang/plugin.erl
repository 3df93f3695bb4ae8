%% This module reads and deletes the plugin's pending messages. On each node, the plugin has a process and two
%% tables of its own:
%%
%%   entries   {delay_entry, Key, Message, Ref}, several to a key
%%   index     the same keys, in order
%%   Key       {delay_key, DueMs, Exchange}
-module(plugin).
-export([status/2, exchanges/2, headers/2, await_empty/2, watch/2, read/2, forget/2]).

-record(batch, {through, count = 0, bytes = 0, messages = []}).

%% Returns, for each node, whether the plugin runs, how many messages it holds, and which boot files need it.
status(null, Nodes) ->
    [erpc:call(Node, fun status/0) || Node <- Nodes].

%% Returns the exchanges, as [vhost, name], for which the plugin holds a message in a vhost that exists.
exchanges(null, Nodes) ->
    Held = lists:usort([Name || Node <- Nodes, Name <- erpc:call(Node, fun exchanges/0)]),
    [Name || [VHost, _] = Name <- Held, rabbit_vhost:exists(VHost)].

%% Returns the headers of pending messages whose names match the pattern, as [vhost, exchange, header]. A header is
%% given as the part of its name that matches, and each exchange has at most one on each node.
headers(Pattern, Nodes) ->
    lists:usort([Header || Node <- Nodes, Header <- erpc:call(Node, fun() -> headers(Pattern) end)]).

%% Waits until the plugin holds no message on any node. Gives up on a node where all are overdue, and none has
%% left for `Ms` milliseconds.
await_empty(Ms, Nodes) ->
    [erpc:call(Node, fun() -> await_empty(pending(), Ms, Ms) end) || Node <- Nodes],
    null.

%% Returns the exchanges, as [vhost, name], for which the plugin takes a message on any node within the next
%% `Ms` milliseconds.
watch(Ms, Nodes) ->
    Watching = [erpc:send_request(Node, fun() -> watch(Ms, whereis(process()), self()) end) || Node <- Nodes],
    lists:usort(lists:flatmap(fun erpc:receive_response/1, Watching)).

%% Returns one batch of a node's pending messages in the order of their due times, and changes nothing.
read(#{<<"node">> := Node, <<"after">> := After, <<"margin_ms">> := MarginMs} = Request, _Nodes) ->
    erpc:call(binary_to_atom(Node), fun() ->
        From = case MarginMs of
            null -> After;
            _ -> max(After, erlang:system_time(millisecond) + MarginMs)
        end,
        {More, Batch} = gather(key_after(From), #batch{through = From}, wall_clock_offset(), Request),
        #{'after' => From, through => Batch#batch.through, more => More,
          messages => lists:reverse(Batch#batch.messages)}
    end).

%% Deletes the messages with these receipts from one node's plugin, and returns how many it found.
forget(#{<<"node">> := Node, <<"after">> := After, <<"through">> := Through, <<"receipts">> := Receipts}, _Nodes) ->
    erpc:call(binary_to_atom(Node), fun() ->
        Forgotten = forget_from(key_after(After), Through, maps:from_keys(Receipts, true)),
        %% The log is synced so that a crash of the broker cannot bring the messages back, to be delivered
        %% twice.
        _ = mnesia:sync_log(),
        Forgotten
    end).

pending() ->
    case ets:info(entries(), size) of
        undefined -> 0;
        Size -> Size
    end.

exchanges() ->
    Add = fun({_, {delay_key, _, Exchange}, _}, Found) -> Found#{name(Exchange) => true} end,
    [Name || pending() > 0, Name <- maps:keys(mnesia:async_dirty(fun mnesia:foldl/3, [Add, #{}, index()]))].

headers(Pattern) ->
    {ok, Compiled} = re:compile(Pattern, [caseless]),
    Add = fun({_, {delay_key, _, Exchange}, Stored, _}, Found) ->
        Names = maps:keys(mc:routing_headers(unwrap(Stored), [x_headers])),
        Matches = [Part || Name <- Names, {match, [Part]} <- [re:run(Name, Compiled, [{capture, first, binary}])]],
        maps:merge(Found, maps:from_list([{name(Exchange), Part} || Part <- Matches]))
    end,
    [Name ++ [Part] || pending() > 0,
                       {Name, Part} <- maps:to_list(mnesia:async_dirty(fun mnesia:foldl/3, [Add, #{}, entries()]))].

await_empty(Pending, LeftMs, _) when Pending =:= 0; LeftMs =< 0 ->
    ok;
await_empty(Before, LeftMs, Ms) ->
    timer:sleep(100),
    Pending = pending(),
    case Pending < Before orelse last_due() > os:system_time(millisecond) of
        true -> await_empty(Pending, Ms, Ms);
        false -> await_empty(Pending, LeftMs - 100, Ms)
    end.

last_due() ->
    case pending() > 0 andalso mnesia:dirty_last(index()) of
        {delay_key, DueMs, _} -> DueMs + wall_clock_offset();
        _ -> null
    end.

status() ->
    %% A fork of the plugin may keep its messages somewhere else, and would then seem to hold none.
    IsRunning = is_pid(whereis(process())) orelse
        lists:keymember(rabbitmq_delayed_message_exchange, 1, application:which_applications()),
    IsRunning andalso ets:info(entries(), size) =:= undefined andalso throw(io_lib:format(
        "the plugin on ~ts has no Mnesia table, so xdelay cannot see its messages. Is it a fork?", [node()])),
    Files = boot_files(),
    #{node => node(), plugin_enabled => IsRunning, pending => pending(), last_due => last_due(),
      unconverted_boot_files => [File || {File, Json} <- Files, names_type(Json)],
      swapped_boot_files => [File || {File, Json} <- Files, binds_to_front(Json)]}.

%% Returns the name and content of each definitions file that this node imports at boot.
boot_files() ->
    Settings = [rabbit_definitions_import_local_filesystem:location(),
                application:get_env(rabbitmq_management, load_definitions, none)],
    [{unicode:characters_to_binary(File), Json}
     || Path <- [rabbit_data_coercion:to_list(Setting) || Setting <- Settings, not is_atom(Setting)],
        File <- [Path | [filename:join(Path, Name) || Name <- filelib:wildcard("*", Path)]],
        {ok, Json} <- [file:read_file(File)]].

%% A node that imports an unknown exchange type does not start.
names_type(Json) ->
    re:run(Json, "\"type\"\\s*:\\s*\"x-delayed-message\"", [{capture, none}]) =:= match.

%% Returns true if the definitions bind an exchange to the front of an exchange that has the plugin's type now.
binds_to_front(Json) ->
    [Name || {ok, #{<<"bindings">> := Bindings}} <- [rabbit_json:try_decode(Json)], is_list(Bindings),
             #{<<"vhost">> := VHost, <<"destination_type">> := <<"exchange">>,
               <<"destination">> := <<"x-delayed.to.", Name/binary>>} <- Bindings,
             {ok, Exchange} <- [rabbit_exchange:lookup({resource, VHost, exchange, Name})],
             element(3, Exchange) =:= 'x-delayed-message'] =/= [].

watch(_Ms, undefined, _Watcher) ->
    [];
watch(Ms, Plugin, Watcher) ->
    Until = erlang:monotonic_time(millisecond) + Ms,
    %% This function runs inside the plugin's process for each of its events, and removes itself once the time
    %% is up.
    Tap = fun(Seen, Event, _) ->
        case {erlang:monotonic_time(millisecond) > Until, Event} of
            {true, _} ->
                done;
            {false, {in, {'$gen_call', _, {delay_message, Exchange, _, _}}}} ->
                Name = name(Exchange),
                is_map_key(Name, Seen) orelse (Watcher ! {arrival, Name}),
                Seen#{Name => true};
            _ ->
                Seen
        end
    end,
    Id = make_ref(),
    ok = sys:install(Plugin, {Id, Tap, #{}}, infinity),
    timer:sleep(Ms),
    ok = sys:remove(Plugin, Id, infinity),
    arrivals().

arrivals() ->
    receive {arrival, Name} -> [Name | arrivals()] after 0 -> [] end.

%% A batch never splits the messages of one millisecond, so a due time is enough to say where the next batch
%% starts.
gather('$end_of_table', Batch, _, _) ->
    {false, Batch};
gather({delay_key, DueMs, _}, #batch{through = Through, count = Count, bytes = Bytes} = Batch, _,
       #{<<"max_messages">> := MaxMessages, <<"max_bytes">> := MaxBytes})
  when DueMs > Through, (Count >= MaxMessages orelse Bytes >= MaxBytes) ->
    {true, Batch};
gather({delay_key, DueMs, _} = Key, #batch{count = Count, bytes = Bytes, messages = Messages}, Offset, Request) ->
    More = [message(Entry, Offset) || Entry <- mnesia:dirty_read(entries(), Key)],
    Size = lists:sum([byte_size(Body) + byte_size(Head) || #{body := Body, properties := Head} <- More]),
    Batch = #batch{through = DueMs, count = Count + length(More), bytes = Bytes + Size,
                   messages = lists:reverse(More, Messages)},
    gather(mnesia:dirty_next(index(), Key), Batch, Offset, Request).

message({delay_entry, {delay_key, DueMs, Exchange}, Stored, _} = Entry, Offset) ->
    Message = unwrap(Stored),
    Content = mc:protocol_state(mc:convert(mc_amqpl, Message)),
    {content, _, Properties, _, _, BodyReversed} = rabbit_binary_parser:ensure_content_decoded(Content),
    [Key | MoreKeys] = mc:routing_keys(Message),
    [VHost, Name] = name(Exchange),
    #{vhost => VHost, exchange => Name, due_ms => DueMs + Offset, receipt => receipt(Entry),
      has_vhost => rabbit_vhost:exists(VHost),
      routing_key => base64:encode(Key),
      properties => base64:encode(rabbit_framing_amqp_0_9_1:encode_properties(with_bcc(Properties, MoreKeys))),
      body => base64:encode(iolist_to_binary(lists:reverse(BodyReversed)))}.

%% Releases before 3.13 stored the message inside a delivery.
unwrap(Stored) when element(1, Stored) =:= delivery -> element(5, Stored);
unwrap(Message) -> Message.

%% Restores the BCC header, which the broker has already turned into routing keys and removed.
with_bcc(Properties, Keys) ->
    Headers = case element(4, Properties) of
        undefined -> [];
        Table -> Table
    end,
    case Keys -- rabbit_basic:header_routes(Headers) of
        [] -> Properties;
        Blind -> setelement(4, Properties, [{<<"BCC">>, array, [{longstr, Key} || Key <- Blind]} | Headers])
    end.

%% The plugin writes its two tables without a transaction, so each key is deleted from inside its
%% process, between two of its own steps. A timer that then finds its key gone moves on to the next.
forget_from({delay_key, DueMs, _} = Key, Through, Moved) when DueMs =< Through ->
    Caller = self(),
    Refs = [Ref || {_, _, _, Ref} = Entry <- mnesia:dirty_read(entries(), Key), is_map_key(receipt(Entry), Moved)],
    Forget = fun(State) -> Caller ! {forgot, forget_key(Key, maps:from_keys(Refs, true))}, State end,
    _ = case whereis(process()) of
        undefined -> Forget(none);
        Plugin -> sys:replace_state(Plugin, Forget, infinity)
    end,
    receive {forgot, Count} -> Count + forget_from(mnesia:dirty_next(index(), Key), Through, Moved) end;
forget_from(_, _, _) ->
    0.

%% A message may have been added under this key since the key was read, and that message must stay.
forget_key(Key, Refs) ->
    IsMoved = fun({_, _, _, Ref}) -> is_map_key(Ref, Refs) end,
    case lists:partition(IsMoved, mnesia:dirty_read(entries(), Key)) of
        {Gone, []} ->
            ok = mnesia:dirty_delete(entries(), Key),
            ok = mnesia:dirty_delete(index(), Key),
            length(Gone);
        {Gone, _} ->
            length([ok = mnesia:dirty_delete_object(entries(), Entry) || Entry <- Gone])
    end.

%% A receipt is the same on every run, so that importing a message twice stores it once.
receipt({delay_entry, {delay_key, DueMs, _}, _, Ref}) ->
    binary:encode_hex(erlang:md5(term_to_binary({DueMs, Ref}))).

%% Returns what to add to a key's time to get wall-clock time. Keys count in Erlang system time, which is
%% monotonic time plus an offset and can differ from the wall clock. The plugin also rounds keys down, hence
%% the extra millisecond. The wall clock is read last, so that a pause between the two readings makes a
%% message late and not early.
wall_clock_offset() ->
    ErlangTime = erlang:system_time(microsecond),
    ceil((os:system_time(microsecond) - ErlangTime) / 1000) + 1.

%% Returns the first key after this millisecond. A binary sorts after any exchange, so the search skips every
%% key of the millisecond.
key_after(DueMs) ->
    mnesia:dirty_next(index(), {delay_key, DueMs, <<>>}).

name(Exchange) ->
    {resource, VHost, exchange, Name} = element(2, Exchange),
    [VHost, Name].

process() -> rabbit_delayed_message.
entries() -> list_to_atom(lists:concat([process(), node()])).
index() -> list_to_atom(lists:concat([process(), node(), "_index"])).
